"""A profile sees compiled models, and torch.compile does not see the profile."""

import copy
import io
import warnings

import pytest
import torch
from pytest import approx  # noqa: PT013
from torch import nn

import nbtrain
from tests.loops import Net, loader, mse, quiet, train


@pytest.fixture
def graphs():
    import torch._dynamo

    class Graphs(list):
        def __call__(self, graph, inputs):
            self.append(graph)
            return graph.forward

        @property
        def breaks(self):
            return sum(torch._dynamo.utils.counters["graph_break"].values())

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    yield Graphs()
    torch._dynamo.reset()


class Annotated(Net):
    def forward(self, x):
        with nbtrain.region("inside"):
            y = super().forward(x)
        nbtrain.log(mean=y.mean())
        return y


def sequential():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))


def in_place(model, **options):
    model.compile(**options)
    return model


def blocks(model, **options):
    model.hidden = torch.compile(model.hidden, **options)
    return model


@pytest.mark.parametrize(
    ("make", "compiler"),
    [
        (Net, torch.compile),
        (sequential, torch.compile),
        (Annotated, torch.compile),
        (Net, in_place),
        (Net, blocks),
    ],
)
@pytest.mark.parametrize("first_use", ["before", "inside"])
def test_no_graph_break_recompilation_or_warning(graphs, make, compiler, first_use):
    eager = make()
    model = copy.deepcopy(eager)
    batch = next(iter(loader(1)))
    if first_use == "before":
        model = compiler(model, backend=graphs, fullgraph=True)
        model(batch[0])
    with warnings.catch_warnings(record=True) as caught, quiet() as run:
        warnings.simplefilter("always", UserWarning)
        if first_use == "inside":
            model = compiler(model, backend=graphs, fullgraph=True)
        train(model, loader(4))
    model(batch[0])
    assert (len(graphs), graphs.breaks) == (1, 0)
    assert [warning for warning in caught if warning.category is UserWarning] == []
    losses, norms = train(eager, loader(4))
    assert run.steps.loss.tolist() == losses
    assert run.steps.grad_norm.tolist() == approx(norms, rel=1e-5)
    assert (run.steps.forward_ms > 0).all()
    assert set(run.grad_norms.layer) == {name for name, _ in eager.named_parameters()}
    assert run.meta["ranks"][0]["models"][0]["compiled"]


def test_a_compiled_model_with_hooks(graphs):
    model = Net()
    model.hidden.register_forward_hook(lambda module, args, output: output * 2)
    compiled = torch.compile(model, backend=graphs, fullgraph=True)
    with quiet() as run:
        losses, _ = train(compiled, loader(3))
    assert run.steps.loss.tolist() == losses
    assert (len(graphs), graphs.breaks) == (1, 0)


def test_a_compiled_function_around_a_model(graphs):
    model = Net()
    loss_of = torch.compile(lambda x, y: mse(model, x, y), backend=graphs, fullgraph=True)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    with quiet() as run:
        for batch in loader(3):
            losses.append(loss_of(*batch))
            losses[-1].backward()
            optimizer.step()
    loss_of(*batch)
    assert run.steps.loss.tolist() == [loss.item() for loss in losses]
    assert (len(graphs), graphs.breaks) == (1, 0)


def test_a_whole_compiled_step_gains_no_graph(graphs):
    def three_steps():
        torch._dynamo.reset()
        graphs.clear()
        torch.manual_seed(0)
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())

        @torch.compile(backend=graphs)
        def one(x, y):
            optimizer.zero_grad()
            loss = mse(model, x, y)
            loss.backward()
            optimizer.step()
            return loss

        return [one(*batch).item() for batch in loader(3)], len(graphs)

    plain = three_steps()
    with quiet() as run:
        assert three_steps() == plain
    assert run.steps.loss.tolist() == plain[0]


@pytest.mark.parametrize("spans", [0, 1000])
def test_dynamo_is_offered_no_frame_of_a_region(graphs, monkeypatch, spans):
    monkeypatch.setattr("nbtrain.capture.region_stats.MAX_SPANS", spans)
    frames = torch._dynamo.utils.counters["frames"]

    def offered(around):
        torch._dynamo.reset()
        frames.clear()

        # Not compiled itself, as after a graph break; what it calls may be.
        @torch.compiler.disable(recursive=False)
        def eager(x):
            for _ in range(300):
                with around("part"):
                    x = x + 1
            return x

        assert torch.compile(lambda x: eager(x * 2), backend=graphs)(torch.zeros(1)) == 300
        return frames["total"]

    with quiet() as run:
        assert offered(nbtrain.region) == offered(io.StringIO)
    assert run.regions.calls.tolist() == [300]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tool", ["script", "trace", "fx", "export"])
def test_other_tracers_work_inside_a_profile(tool):
    model, x = sequential(), torch.ones(2, 4)
    with quiet() as run:
        traced = {
            "script": lambda: torch.jit.script(model),
            "trace": lambda: torch.jit.trace(model, x),
            "fx": lambda: torch.fx.symbolic_trace(model),
            "export": lambda: torch.export.export(model, (x,)).module(),
        }[tool]()
        assert torch.equal(traced(x), model(x))
    assert not run.meta["ranks"][0].get("notes")


@pytest.mark.slow
@pytest.mark.parametrize("call", ["optimizer.zero_grad", "model.zero_grad", "clip_norm", "clip_value"])
def test_a_warm_compiled_step_is_not_compiled_again_in_every_profile(graphs, call):
    model = sequential()
    optimizer = torch.optim.AdamW(model.parameters())
    frames = torch._dynamo.utils.counters["frames"]

    @torch.compile(backend=graphs)
    def step(x):
        model(x).square().mean().backward()
        if call == "clip_norm":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        elif call == "clip_value":
            nn.utils.clip_grad_value_(model.parameters(), 1.0)
        optimizer.step()
        (model if call == "model.zero_grad" else optimizer).zero_grad()

    def compilations():
        before = frames["total"]
        for _ in range(3):
            step(torch.ones(2, 4))
        return frames["total"] - before

    compilations()
    counts = [compilations()]
    for _ in range(3):
        with quiet() as run:
            counts.append(compilations())
        assert len(run.steps) == 3
    # Dynamo checks the identity of the functions that clip, so it compiles them once with our wrappers.
    assert counts.pop(1) <= int("clip" in call)
    assert [*counts, compilations()] == [0] * 4
