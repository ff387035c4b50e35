import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import nbtrain
from nbtrain import NbtrainError, distributed
from nbtrain.train import grad_norm, log_tensor_stats
from tests.jobs.support import spawn
from tests.loops import quiet


def with_grad(grad):
    parameter = nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype))
    parameter.grad = grad
    return parameter


@st.composite
def gradients(draw):
    shape = draw(st.lists(st.integers(0, 6), max_size=3) | st.just([200, 200]))
    dtype = draw(
        st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
    )
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    return (torch.randn(shape, generator=generator) * 10.0 ** draw(st.integers(-4, 4))).to(dtype)


@settings(
    derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(gradients(), max_size=6), st.sampled_from([0.5, 1, 2, 2, 3, 4.5, 16, math.inf]))
def test_it_agrees_with_a_float64_reference(grads, p):
    sizes = torch.cat([torch.zeros(1).double(), *(grad.abs().double().flatten() for grad in grads)])
    expected = sizes.max() if p == math.inf else sizes.pow(p).sum().pow(1 / p)
    assert grad_norm(map(with_grad, grads), p).item() == pytest.approx(expected.item(), rel=1e-4, abs=0)


def test_no_gradients_give_zero():
    assert grad_norm([]) == grad_norm(nn.Linear(1, 1)) == grad_norm(nn.Linear(1, 1), math.inf) == 0


@pytest.mark.parametrize("p", [1, 2, 3, "inf"])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_nan_is_not_hidden(p, position):
    grads = [torch.ones(3) for _ in range(3)]
    grads[position][1] = math.nan
    assert grad_norm(map(with_grad, grads), p).isnan()


def test_fp16_does_not_overflow():
    assert grad_norm(with_grad(torch.full((4,), 60000.0).half())) == 120000


def test_repeated_sparse_rows_are_added_first_and_every_kind_of_argument_works():
    table = nn.Embedding(5, 4, sparse=True)
    table(torch.tensor([1, 1, 1])).sum().backward()
    for parameters in (table, table.weight, table.parameters(), torch.optim.SGD(table.parameters())):
        assert grad_norm(parameters) == 6


def test_bad_arguments_are_named():
    with pytest.raises(NbtrainError, match="norm_type=0"):
        grad_norm([], 0)
    with pytest.raises(NbtrainError, match="a module, an optimizer or tensors"):
        grad_norm(nn.Linear(1, 1).named_parameters())
    with pytest.raises(NbtrainError, match="every=0"):
        log_tensor_stats("x", torch.ones(1), every=0)


def test_neither_waits_for_a_card(card):
    model = nn.Linear(4, 1).cuda()
    model(torch.ones(4, device="cuda")).backward()
    with quiet():
        before = card.syncs
        norm = grad_norm(model)
        log_tensor_stats("weight", model.weight)
        assert card.syncs == before
    assert norm.item() == pytest.approx(5**0.5)


def test_stats_are_logged_every_so_often_from_each_runs_first_call():
    for _ in range(2):
        with quiet() as run:
            for step in nbtrain.steps(range(5)):
                log_tensor_stats("hidden", torch.full((2, 2), 10000.0 * (step + 1)).half(), every=3)
        rows = run.metrics[["step", "name", "value"]].to_numpy().tolist()
        assert rows == [
            [0, "hidden/norm", 2e4],
            [0, "hidden/rms", 1e4],
            [3, "hidden/norm", 8e4],
            [3, "hidden/rms", 4e4],
        ]


def test_outside_a_profile_stats_are_returned_with_no_graph():
    stats = log_tensor_stats("alone", torch.ones(9, requires_grad=True), every=1)
    assert stats == {"norm": 3, "rms": 1}
    assert not stats["norm"].requires_grad


def test_one_rank_alone_can_log_stats():
    def work():
        for _ in nbtrain.steps(range(1)):
            if distributed.rank() == 1:
                log_tensor_stats("x", torch.ones(4, dtype=torch.int64))

    rows = spawn(work).run.metrics[["rank", "name", "value"]].to_numpy().tolist()
    assert rows == [[1, "x/norm", 2], [1, "x/rms", 1]]
