import copy
import math

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from nbtrain import NbtrainError, NbtrainWarning, distributed
from nbtrain.train import AmpStep, amp_dtype
from tests.jobs.support import spawn
from tests.loops import quiet


def setup(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01), torch.randn(12, 5, 4)


def loss_of(model, x):
    return (model(x).float() - 3).square().mean()


def by_hand(dtype, accumulate, clip):
    model, optimizer, batches = setup()
    scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
    norms = []
    for index, x in enumerate(batches, 1):
        with torch.autocast(
            "cpu", dtype=dtype if dtype is not torch.float32 else None, enabled=dtype is not torch.float32
        ):
            loss = loss_of(model, x) / accumulate
        scaler.scale(loss).backward()
        if index % accumulate == 0:
            scaler.unscale_(optimizer)
            norms.append(nn.utils.get_total_norm([one.grad for one in model.parameters()]).item())
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return model, norms


def run_amp(amp, model, batches):
    norms = []
    for x in batches:
        with amp.autocast():
            loss = loss_of(model, x)
        norms.append(amp(loss))
    return norms


@pytest.mark.parametrize("name", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("clip", [None, 0.5])
def test_the_weights_are_those_of_the_hand_written_recipe(name, accumulate, clip):
    expected, expected_norms = by_hand(amp_dtype(name), accumulate, clip)
    model, optimizer, batches = setup()
    amp = AmpStep(optimizer, dtype=name, accumulate=accumulate, clip=clip)
    norms = run_amp(amp, model, batches)
    assert all(map(torch.equal, model.parameters(), expected.parameters()))
    assert not torch.equal(model[0].weight, setup()[0][0].weight)
    assert [norm is not None for norm in norms] == [index % accumulate == 0 for index in range(1, 13)]
    assert [float(norm) for norm in norms if norm is not None] == pytest.approx(expected_norms, nan_ok=True)
    assert amp.scaler.is_enabled() == (name == "fp16")


def test_a_generator_of_parameters_is_clipped_at_every_update_and_sparse_ones_too():
    table = nn.Embedding(3, 4, sparse=True)
    nn.init.zeros_(table.weight)
    amp = AmpStep(torch.optim.SGD(table.parameters(), lr=1), clip=1, parameters=table.parameters())
    assert [amp(table(torch.tensor([1, 1])).sum()) for _ in range(2)] == [4, 4]
    assert table.weight.norm().item() == pytest.approx(2)


def test_a_profile_gets_scale_skips_loss_and_the_norm_before_clipping():
    model, optimizer, batches = setup()
    batches[1] = math.inf
    amp = AmpStep(optimizer, dtype="fp16", clip=0.1, scaler=torch.amp.GradScaler("cpu", init_scale=8.0))
    first_loss = loss_of(model, batches[0]).item()
    with quiet() as run:
        norms = run_amp(amp, model, batches[:3])
    assert run.steps["loss_scale"].tolist() == [8, 8, 4]
    assert run.steps["skipped_updates"].tolist() == [0, 1, 1]
    assert run.steps["skipped"].tolist() == [False, True, False]
    assert run.steps["loss"][0] == pytest.approx(first_loss, rel=0.01)
    assert run.steps["grad_norm"][2] == pytest.approx(norms[2].item())
    assert norms[2] > 1
    assert amp.skipped == 1


def test_state_survives_a_round_trip_and_a_change_of_precision():
    model, optimizer, batches = setup()
    amp = AmpStep(optimizer, dtype="fp16")
    run_amp(amp, model, batches[:2] * math.inf)
    state = copy.deepcopy(amp.state_dict())
    fresh = AmpStep(optimizer, dtype="fp16")
    fresh.load_state_dict(AmpStep(optimizer, dtype="bf16").state_dict())
    fresh.load_state_dict(state)
    assert (fresh.scaler.get_scale(), fresh.skipped) == (2**14, 2)
    fresh.load_state_dict(torch.amp.GradScaler("cpu", init_scale=4.0).state_dict())
    assert fresh.scaler.get_scale() == 4


def test_saving_in_the_middle_of_an_update_warns():
    model, optimizer, batches = setup()
    amp = AmpStep(optimizer, accumulate=4)
    run_amp(amp, model, batches[:1])
    with pytest.warns(NbtrainWarning, match="1 of 4 batches"):
        amp.state_dict()


@pytest.mark.filterwarnings("ignore:Using backward")
def test_create_graph_keeps_gradients_differentiable():
    weight = nn.Parameter(torch.tensor(2.0))
    AmpStep(torch.optim.SGD([weight]))(weight**3, update=False, create_graph=True)
    assert torch.autograd.grad(weight.grad, weight) == (12,)


def accumulate_under_ddp():
    layers, optimizer, _ = setup()
    model, reductions = distributed.wrap_ddp(layers), []

    def counted(state, bucket):
        reductions.append(index)
        return allreduce_hook(state, bucket)

    model.register_comm_hook(None, counted)
    amp = AmpStep(optimizer, accumulate=3, model=model)
    for index, x in enumerate(setup(distributed.rank())[2][:7]):
        with amp.autocast(update=True if index == 6 else None):
            loss = loss_of(model, x)
        amp(loss)
    with amp.autocast():
        loss = loss_of(model, x)
    with pytest.raises(NbtrainError, match="without gradient synchronisation"):
        amp(loss, update=True)
    return reductions, [parameter.tolist() for parameter in model.parameters()]


def test_ddp_synchronises_only_for_the_update():
    first, second = spawn(accumulate_under_ddp).results
    assert first[0] == [2, 5, 6]
    assert first == second


def test_on_a_card_it_waits_no_more_than_the_scaler_does(card):
    model = nn.Linear(4, 1).cuda()
    x = torch.ones(2, 4, device="cuda")
    amp = AmpStep(torch.optim.SGD(model.parameters(), lr=0.01), dtype="fp16", clip=1.0)
    with quiet():
        before = card.syncs
        for _ in range(3):
            amp(loss_of(model, x))
        # GradScaler itself reads whether to skip, once for each update.
        assert card.syncs - before == 3


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("BF16", torch.bfloat16),
        ("16-mixed", torch.float16),
        (torch.float16, torch.float16),
        (None, torch.float32),
        ("auto", torch.float32),
    ],
)
def test_dtype_names(name, dtype):
    assert amp_dtype(name, device="cpu") is dtype


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_auto_takes_bf16_only_where_the_card_has_it(card, capability, dtype):
    card.gpus[0].capability = capability
    assert amp_dtype("auto") is dtype


@pytest.mark.parametrize("options", [{"dtype": "fp8"}, {"clip": -1}, {"accumulate": 0}])
def test_bad_options_are_named(options):
    with pytest.raises(NbtrainError, match=str(next(iter(options.values())))):
        AmpStep(setup()[1], **options)
