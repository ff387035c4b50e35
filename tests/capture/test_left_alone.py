"""Programs that do something unusual work under a profile as they do without one."""

import contextlib
import copy
import io
import linecache
import pickle
import signal
import subprocess
import sys
import weakref
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from nbtrain import frames
from nbtrain.capture.device_tracker import DeviceTracker
from nbtrain.capture.measurements import fetches, forward
from nbtrain.capture.measurements.gradients.monitor import GradientProbe
from nbtrain.capture.source import lines, parsing
from nbtrain.devices.torch_compat.tensors import PUSH_MODE
from tests.footprint import WorkerFootprints, footprint
from tests.loops import Net, loader, mse, quiet, train

every_reader = pytest.mark.parametrize(
    "options", [{}, {"lines": True}, {"watch": ["value"]}, {"modules": True, "data": True}], ids=str
)


def curves(run):
    return {name: rows.value.tolist() for name, rows in run.metrics.groupby("name")}


@every_reader
def test_a_dict_from_locals_gains_nothing(options):
    def fit(lr=0.1):
        config = locals()
        model, lr = Net(), lr / 2
        for value in (0.5, 0.25):
            train(model, loader(10))
            print(value)
        return config

    with quiet(**options):
        config = fit()
    assert config == {"lr": 0.1}


@every_reader
def test_variables_made_by_exec_stay(options):
    def fit():
        exec("made = 7")
        for value in (0.5, 0.25):
            train(Net(), loader(10))
            print(value)
        return eval("made")

    if sys.version_info >= (3, 13):
        pytest.skip("exec makes no lasting variable in a function")
    with quiet(**options):
        assert fit() == 7


@pytest.mark.parametrize(
    ("expression", "kept"),
    [
        ("locals()", True),
        ("vars()", True),
        ("dict(config=locals())", True),
        ("dict(locals())", False),
        ("locals().copy()", False),
        ("{**locals()}", False),
        ("'x' in locals()", False),
        ("vars(args)", False),
    ],
)
def test_only_a_function_that_may_keep_its_locals_goes_unread(expression, kept):
    space = {"sys": sys, "read": frames.variables_of}
    exec(f"def fn(args):\n config = {expression}\n return read(sys._getframe())", space)
    assert ("args" not in space["fn"](Namespace())) == (kept and sys.version_info < (3, 13))


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="every function can be read")
def test_an_unread_variable_is_not_taken_for_the_global_of_its_name(monkeypatch):
    monkeypatch.setitem(globals(), "value", 9.0)

    def fit():
        config = locals()
        for value in (0.5, 0.25):
            train(Net(), loader(2))
            print(value)
        return config

    with quiet() as run:
        fit()
    assert curves(run) == {"value": [0.5, 0.25]}
    monkeypatch.delitem(globals(), "value")
    with quiet(watch=["value"]) as run:
        fit()
    assert "use dict(locals())" in run.meta["ranks"][0]["notes"][0]


ZERO_TENSORS = """
import nbtrain, torch
model, x = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Tanh()), torch.randn(4, 8).requires_grad_()
with nbtrain.profile(report=False, live=False, find_nan=True):
    torch.func.jvp(model, (x,), (x,))
    (gradient,) = torch.autograd.grad(model(x).abs().mean(), x, create_graph=True)
    gradient.square().sum().backward()
"""


@pytest.mark.slow
def test_find_nan_survives_autograds_zero_tensors():
    done = subprocess.run([sys.executable, "-c", ZERO_TENSORS], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_find_nan_runs_a_full_graph_and_it_compiles_afterwards():
    graphs, x = [], torch.ones(4, 8)
    model = torch.compile(nn.Linear(8, 1), backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    with quiet(find_nan=True):
        inside = model(x)
        if torch.__version__ >= "2.7":  # before, `cond` runs under no dispatch mode but torch's own
            assert torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).equal(x.sin())
    assert not graphs
    assert model(x).equal(inside)
    assert len(graphs) == 1


@pytest.mark.parametrize("event", ["call", "return"])
def test_an_interrupt_as_the_dispatch_mode_is_entered_leaves_nothing(monkeypatch, event):
    monkeypatch.setattr("nbtrain.session.profiling.SHUTDOWN_LIMIT_S", 0)  # as after a slow start

    def interrupt(frame, now, arg):
        if now == event and frame.f_code is PUSH_MODE.get().__code__:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    before = footprint()
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt), quiet(find_nan=True):
            pass
    finally:
        sys.setprofile(None)
    assert footprint() == before


def printing():
    for value in (0.5, 0.25):
        train(Net(), loader(2))
        print(value)


def test_a_log_file_that_is_dropped_is_closed(tmp_path):
    with quiet() as run:
        with contextlib.redirect_stdout((tmp_path / "log").open("w")) as file:
            printing()
        gone = weakref.ref(file)
        with pytest.warns(ResourceWarning):
            del file
        assert (gone(), (tmp_path / "log").read_text()) == (None, "0.5\n0.25\n")
    assert curves(run) == {"value": [0.5, 0.25]}


def test_a_stream_that_forwards_follows_its_target():
    class Forward:
        def __getattr__(self, name):
            return getattr(vars(self)["target"], name)

    stream, targets = Forward(), [io.StringIO(), io.StringIO()]
    with quiet(), contextlib.redirect_stdout(stream):
        for stream.target in targets:
            printing()
    assert [target.getvalue() for target in targets] == ["0.5\n0.25\n"] * 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda log: pickle.loads(pickle.dumps(log))])
def test_a_copy_of_a_stream_writes_to_itself(clone):
    with quiet():
        with contextlib.redirect_stdout(io.StringIO()) as log:
            printing()
        twin = clone(log)
        twin.write("more")
    assert (log.getvalue(), twin.getvalue()) == ("0.5\n0.25\n", "0.5\n0.25\nmore")


def test_a_cell_is_parsed_and_indexed_once_however_many_lines_print(monkeypatch):
    cell = ["for i in (1, 2):\n", "    train(Net(), loader(1))\n"]
    cell += [f"    a{n} = i / 4; print(a{n})\n" for n in range(50)]
    name, indexed, index = "<ipython-input-77-abc>", [], parsing.Source._index
    monkeypatch.setitem(linecache.cache, name, (0, None, cell, name))
    monkeypatch.setattr(parsing.Source, "_index", lambda s, *a: indexed.append(s.lines) or index(s, *a))
    with quiet() as run:
        exec(compile("".join(cell), name, "exec"), dict(globals()))
    assert curves(run) == {f"a{n}": [0.25, 0.5] for n in range(50)}
    assert sum(each is cell for each in indexed) == 102


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"data": True}, {"find_nan": True}, {"lines": True}], ids=str)
def test_persistent_workers_keep_nothing_of_the_profile(options):
    def workers():
        forked = {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": True}
        return DataLoader(WorkerFootprints(), None, **forked)

    plain, older, newer = list(workers()), workers(), workers()
    list(older)
    with quiet(**options):
        during = [*older, *newer]
    assert [each.worker for each in during] == [True] * 4
    assert [*older, *newer] == plain * 2


def test_no_file_of_nbtrains_is_the_users():
    assert not any(lines.is_users(str(path)) for path in Path(frames.__file__).parent.rglob("*.py"))
    assert lines.is_users(__file__)


# ---- Batches and signals


def test_a_batch_can_be_swapped():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with quiet() as run:
        for x, y in loader(4):
            torch.utils.swap_tensors(x, x.clone())
            mse(model, x, y).backward()
            optimizer.step()
    assert len(run.steps) == 4


def test_a_lazy_batch_is_read_by_the_loop_alone():
    reads = []

    class Augmented(Mapping):
        def __init__(self, samples):
            self.samples = samples

        def __getitem__(self, key):
            reads.append(key)
            return torch.stack(self.samples) + torch.rand(())

        def __iter__(self):
            return iter(["x"])

        def __len__(self):
            return 1

    model = nn.Linear(4, 1)
    with quiet() as run:
        for batch in DataLoader(torch.ones(22, 4), 4, collate_fn=Augmented):
            model(batch["x"]).sum().backward()
    assert reads == ["x"] * 6
    assert run.steps.samples.tolist() == [4] * 5 + [2]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(fetches, "samples_in"), (forward, "is_traced"), (DeviceTracker, "lap"), (GradientProbe, "_launch")],
)
def test_an_exception_from_a_signal_handler_reaches_the_loop(monkeypatch, owner, name):
    def handler(number, frame):
        raise TimeoutError

    def signalled(*args):
        if pending:
            signal.raise_signal(pending.pop())
        return original(*args)

    pending, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, signalled)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with quiet() as run:
            pending.append(signal.SIGUSR1)
            with pytest.raises(TimeoutError):
                train(Net(), loader(3))
            losses, _ = train(Net(), loader(3))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert run.steps.loss.tolist()[-2:] == losses[-2:]
