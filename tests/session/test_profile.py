"""A profile changes nothing, breaks nothing and leaves nothing."""

import copy
import gc
import multiprocessing
import os
import pickle
import random
import signal
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import nbtrain
from nbtrain.capture.measurements import models
from nbtrain.capture.measurements.gradients import monitor
from tests.footprint import footprint
from tests.loops import Net, Points, SlowSGD, loader, mse, quiet, touch_pages, train

MB = 1_000_000


def test_planted_delays_land_in_their_phases_on_the_real_clock():
    slept = {}

    def sleep(ms):
        # A loaded machine oversleeps, so each phase is held to what its sleeps really took.
        start = time.perf_counter()
        time.sleep(ms / 1e3)
        slept.setdefault(ms, []).append((time.perf_counter() - start) * 1e3)

    model = Net(sleep, forward_ms=50, backward_ms=60)
    with quiet() as run:
        train(model, loader(7, sleep, 80), SlowSGD(model.parameters(), sleep, 45))
    for phase, ms in {"data": 40, "forward": 50, "backward": 60, "optimizer": 45}.items():
        planted = np.reshape(slept[ms], (7, -1)).sum(1)
        assert 1 <= np.median(run.steps[f"{phase}_ms"] / planted) <= 1.1, phase


def passing_tensors(memory):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train(model, loader(1), optimizer)
    with quiet(memory=memory) as run:
        for index, batch in enumerate(loader(5)):
            if index == 2:
                with nbtrain.region("outer", memory=True):
                    torch.ones(25 * MB)
                    with nbtrain.timed("inner"):
                        pass
            train(model, [batch], optimizer)
        torch.ones(50 * MB)
    return run


@pytest.mark.slow
@pytest.mark.parametrize("memory", [True, "exact"])
def test_a_passing_tensor_shows_in_its_step_only(memory):
    # A process that has run many tests can serve 100 MB from pages that it already holds.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        run = fresh.submit(passing_tensors, memory).result()
    peaks = run.steps.peak_bytes - run.steps.peak_bytes[1]
    assert peaks.tolist()[2:] == pytest.approx([100 * MB, 0, 0], abs=8 * MB)
    assert run.steps.end_bytes[2] < run.steps.peak_bytes[2] - 90 * MB
    outer, inner = run.regions.peak_bytes
    assert outer - inner == pytest.approx(100 * MB, abs=8 * MB)
    assert run.peak_bytes - run.steps.peak_bytes[1] == pytest.approx(200 * MB, abs=8 * MB)


def test_exact_memory_gives_way_to_a_scheduled_profiler():
    model, traces = Net(), []
    schedule = torch.profiler.schedule(wait=2, warmup=2, active=2, repeat=1)
    with (  # noqa: PT031
        pytest.warns(nbtrain.NbtrainWarning, match="cannot be shared"),
        torch.profiler.profile(
            schedule=schedule, on_trace_ready=lambda done: traces.append(done.events())
        ) as theirs,
        quiet(memory="exact") as run,
    ):
        for batch in loader(8):
            train(model, [batch])
            theirs.step()
    assert len(run.steps) == 8
    assert any(event.name == "aten::linear" for event in traces[0])


def test_validation_has_a_peak_of_its_own():
    model = Net()
    with quiet() as run:
        for _ in range(2):
            train(model, loader(2))
            for x, _ in loader(1):
                model(x)
                touch_pages(100 * MB)
    assert (run.steps.eval_peak_bytes - run.steps.peak_bytes)[1] > 90 * MB
    assert run.steps.eval_peak_bytes.isna().tolist() == [True, False, True, False]


def test_unmeasured_memory_is_missing():
    with quiet(memory=False) as run:
        train(Net(), loader(2))
    assert run.peak_bytes is None
    assert run.steps.peak_bytes.isna().all()


def test_results_and_random_state_are_bit_identical(tmp_path):
    def training():
        torch.manual_seed(1)
        random.seed(1)
        np.random.seed(1)
        model = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 1))
        losses, _ = train(model, loader(30, shuffle=True), torch.optim.AdamW(model.parameters()))
        draws = torch.rand(1).item(), random.random(), np.random.rand()
        return losses, [parameter.tolist() for parameter in model.parameters()], draws

    plain = training()
    with nbtrain.profile(save=tmp_path, live="text"):
        inside = training()
    assert inside == plain


def test_modules_are_untouched_and_not_kept_alive():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    keys = set(vars(model)), set(vars(optimizer))
    with quiet():
        train(model, loader(2), optimizer)
        assert (set(vars(model)), set(vars(optimizer))) == keys
        assert model._compiled_call_impl is None
        pickle.loads(pickle.dumps(copy.deepcopy(model)))(torch.ones(4))
        loss = mse(model, torch.ones(4), 0)
        loss.backward()
        optimizer.step()
        references = [weakref.ref(kept) for kept in (loss, model.out.weight.grad, model, optimizer)]
        del loss, model, optimizer
        gc.collect()
        assert [reference() for reference in references] == [None] * 4


def test_a_hundred_runs_with_every_ending_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Net()

    def once(ending):
        try:
            with quiet():
                train(model, loader(2))
                if ending:
                    raise ending
        except (KeyError, KeyboardInterrupt, SystemExit):
            pass
        return nbtrain.last_run().status

    def state():
        process = psutil.Process()
        return footprint(), threading.active_count(), process.num_fds(), signal.getsignal(signal.SIGTERM)

    once(KeyError)
    gc.collect()
    before = state()
    statuses = [once(ending) for ending in (None, KeyError, KeyboardInterrupt, SystemExit(0)) * 25]
    assert statuses == ["finished", "failed", "interrupted", "finished"] * 25
    assert state() == before
    assert not list(tmp_path.iterdir())


def test_the_users_exception_passes_through_after_the_partial_report(capsys):
    model, error = Net(), RuntimeError("planted")

    def hook(module, args):
        calls.append(1)
        if len(calls) == 4:
            raise error

    calls = []
    model.hidden.register_forward_pre_hook(hook)
    with pytest.raises(RuntimeError) as caught, nbtrain.profile(live=False) as run:
        train(model, loader(9))
    assert caught.value is error
    assert len(run.steps) == 3
    assert run.meta["ranks"][0]["error"] == {
        "type": "RuntimeError",
        "message": "planted",
        "step": 3,
        "phase": "forward",
        "location": f"test_profile.py, line {hook.__code__.co_firstlineno + 3}",
        "code": "raise error",
    }
    assert "planted" in capsys.readouterr().out


def test_running_out_of_memory_names_the_step_phase_and_holders():
    class Greedy(Net):
        def forward(self, x):
            hoard = torch.ones(5 * MB)
            return super().forward(x) if self.training else torch.empty(2**50) + hoard

    model = Greedy()
    with pytest.raises(RuntimeError), quiet() as run:  # noqa: PT012
        train(model, loader(2))
        train(model.eval(), loader(2))
    error = run.meta["ranks"][0]["error"]
    assert (error["out_of_memory"], error["step"], error["phase"]) == (True, 2, "forward")
    assert any("hoard" in holder["name"] and holder["bytes"] == 20 * MB for holder in error["holders"])
    assert "hoard" in str(run)


@pytest.mark.parametrize(
    ("owner", "name", "missing"), [(monitor, "NormPlan", "grad_norm"), (models.Models, "meet", None)]
)
def test_a_faulty_probe_is_turned_off_with_one_warning(monkeypatch, owner, name, missing):
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 1 / 0)
    with pytest.warns(nbtrain.NbtrainWarning, match="turned off") as caught, quiet() as run:
        losses, _ = train(Net(), loader(4))
    assert [warning.category for warning in caught].count(nbtrain.NbtrainWarning) == 1
    assert run.steps.loss.tolist() == losses
    assert missing is None or run.steps[missing].isna().all()
    assert "ZeroDivisionError" in str(run)


def test_a_faulty_view_is_turned_off_with_one_warning(monkeypatch, ticking):
    monkeypatch.setattr("nbtrain.views.live.terminal.TerminalView.refresh", lambda self: 1 / 0)
    with pytest.warns(nbtrain.NbtrainWarning, match="live view") as caught, quiet(live="text") as run:
        train(Net(ticking.wait, 200), loader(4))
    assert (len(caught), len(run.steps)) == (1, 4)


def test_a_profile_inside_a_profile_records_in_both():
    model = Net()
    with quiet() as outer:
        first, _ = train(model, loader(2))
        with quiet() as inner, nbtrain.region("both"):
            second, _ = train(model, loader(3))
        third, _ = train(model, loader(1))
    assert inner.steps.loss.tolist() == second
    assert outer.steps.loss.tolist() == first + second + third
    assert (outer.steps.forward_ms > 0).all()
    assert inner.regions.path.tolist() == outer.regions.path.tolist() == ["both"]
    assert nbtrain.last_run() is outer


def test_profiles_on_two_threads_may_end_in_any_order():
    began, may_end, runs = threading.Event(), threading.Event(), []

    def other():
        with quiet() as run:
            began.set()
            may_end.wait(60)
            train(Net(), loader(5))
        runs.append(run)

    thread = threading.Thread(target=other)
    with quiet() as run:
        thread.start()
        began.wait(60)
        train(Net(), loader(2))
    may_end.set()
    thread.join()
    assert (len(run.steps), len(runs[0].steps)) == (2, 5)


class Instrumented(Points):
    def __getitem__(self, index):
        with nbtrain.region("worker"), nbtrain.timed():
            nbtrain.log(in_worker=os.getpid())
            nbtrain.step()
            return nn.Identity()(self.x[index]), self.y[index]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forked_workers_record_nothing(tmp_path):
    batches = DataLoader(Instrumented(8), batch_size=2, num_workers=2, multiprocessing_context="fork")
    with quiet(save=tmp_path) as run:
        losses, _ = train(Net(), batches)
    assert run.steps.loss.tolist() == nbtrain.load(tmp_path).steps.loss.tolist() == losses
    assert run.regions.empty
    assert run.metrics.empty
    assert run.meta["ranks"][0]["loaders"][0]["num_workers"] == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory": "precise"}, "memory='precise'"),
        ({"memory": "exact", "ops": True}, "one at a time"),
        ({"live": "html"}, "live='html'"),
        ({"device": "tpu"}, "tpu"),
        ({"first_step": -1}, "first_step=-1"),
        ({"name": len}, "name"),
        ({"config": 3}, "config=3"),
        ({"save": __file__}, "is a file"),
    ],
)
def test_bad_arguments_fail_before_the_block_runs(options, words):
    with pytest.raises(nbtrain.NbtrainError, match=words), nbtrain.profile(**options):
        pytest.fail("the block ran")


def test_config_reaches_the_report_without_its_secrets():
    with quiet(config={"width": 4321, "hf_token": "hunter2"}) as run:
        pass
    assert run.meta["config"]["width"] == 4321
    assert "4321" in str(run)
    assert "hunter2" not in repr(run.meta)


def test_every_table_is_a_frame_even_when_empty():
    with quiet() as run:
        pass
    for table in ("steps", "metrics", "regions", "gaps", "grad_norms", "modules", "lines", "ops", "syncs"):
        assert getattr(run, table).empty
        assert getattr(run, table).columns[0] == "rank"
    assert pickle.loads(pickle.dumps(run)).wall_ms == run.wall_ms
