import argparse
import fractions
import itertools
import os
import random
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import nbtrain
from nbtrain import NbtrainError, NbtrainWarning, distributed, train
from tests.jobs.support import spawn
from tests.loops import quiet

STEPS = 12


def fit(folder, stop, seed):
    """Training that draws on every source of randomness, and goes on from `folder` if it can."""
    train.seed_everything(seed, per_rank=True)
    layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model = distributed.wrap_ddp(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    # A NumPy rate, as np.cos gives, ends up in the state of both the scheduler and the optimizer.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / STEPS))
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    amp = train.AmpStep(optimizer, dtype="fp16", scaler=scaler)
    noise = torch.Generator().manual_seed(seed + distributed.rank())
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": amp, "noise": noise}
    start = train.resume(folder, **parts).step
    for _ in range(start, stop):
        x = torch.randn(6, 4) + torch.rand(4, generator=noise) + random.gauss(0, 1) + np.random.randn()
        with amp.autocast():
            loss = model(x).float().square().mean()
        amp(loss)
        scheduler.step()
    train.save_checkpoint(folder, stop, **parts)
    return start, scaler.get_scale(), [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stop", random.Random(0).sample(range(1, STEPS), 2))
def test_resuming_continues_bit_for_bit(tmp_path, ranks, stop):
    def run(*args):
        return [fit(*args)] if ranks == 1 else spawn(fit, args=args).results

    straight = run(tmp_path / "straight", STEPS, 0)
    run(tmp_path / "stopped", stop, 0)
    assert run(tmp_path / "stopped", STEPS, 99) == [(stop, *rest) for _, *rest in straight]


def test_another_number_of_ranks_goes_on_with_a_warning(tmp_path):
    spawn(fit, args=(tmp_path, 2, 0))
    with pytest.warns(NbtrainWarning, match="saved by 2 ranks and there are now 1"):
        assert fit(tmp_path, 3, 0)[0] == 2


def write_until_killed(folder, ready):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait for them
    model = nn.Linear(300, 300)
    for step in itertools.count(train.resume(folder, model=model).step + 1):
        nn.init.constant_(model.weight, step)
        train.save_checkpoint(folder, step, model=model, keep=1)
        os.write(ready, b"%d\n" % step)


def kill_the_writer_repeatedly(folder):
    moments, model = random.Random(0), nn.Linear(300, 300)
    train.save_checkpoint(folder, 0, model=model)
    mid_write = 0
    for _ in range(50):
        readable, writable = os.pipe()
        if not (writer := os.fork()):
            try:
                write_until_killed(folder, writable)
            finally:
                os._exit(1)
        os.close(writable)
        with os.fdopen(readable) as saved:
            first = saved.readline()
            time.sleep(moments.uniform(0, 0.02))
            os.kill(writer, signal.SIGKILL)
            os.waitpid(writer, 0)
            confirmed = int([first, *saved][-1])
        partials = list(folder.glob(".*.partial"))
        mid_write += len(partials)
        with warnings.catch_warnings():
            warnings.simplefilter("error", NbtrainWarning)
            step = train.resume(folder, model=model).step
        assert step >= confirmed
        assert (model.weight == step).all()
        assert len(partials) <= 1
    return mid_write


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_killing_the_writer_at_50_moments_never_loses_the_last_good_checkpoint(tmp_path):
    # In a rank, which has none of the threads that other tests leave in pytest's process.
    assert spawn(kill_the_writer_repeatedly, 1, args=(tmp_path,), init_group=False).results[0] > 0


def run_out_of_room(folder):
    import resource

    train.save_checkpoint(folder, 1, model=nn.Linear(2, 2), keep=1)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    with pytest.raises(OSError, match=r"could not save.*File too large"):
        train.save_checkpoint(folder, 2, model=nn.Linear(1000, 1000), keep=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_running_out_of_room_mid_write_leaves_the_last_good_one(tmp_path):
    spawn(run_out_of_room, args=(tmp_path,))
    assert list(tmp_path.iterdir()) == [train.latest_checkpoint(tmp_path)]
    assert train.read_weights(train.latest_checkpoint(tmp_path)).step == 1


def test_steps_sort_as_numbers_and_keep_spares_other_files(tmp_path):
    (tmp_path / "best.pt").touch()
    for step in (8, 9, 10, 99_999_999, 100_000_000):
        assert train.save_checkpoint(tmp_path, step, keep=2) == train.latest_checkpoint(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"best.pt", "step-99999999.pt", "step-100000000.pt"}


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-100], lambda data: b"", lambda data: data[:30_000] + bytes(64) + data[30_064:]],
)
def test_a_torn_file_is_skipped_with_a_warning(tmp_path, damage):
    model = nn.Linear(100, 100)
    good, torn = (train.save_checkpoint(tmp_path, step, model=model) for step in (1, 2))
    torn.write_bytes(damage(torn.read_bytes()))
    with pytest.warns(NbtrainWarning, match="step-00000002.pt is truncated or damaged"):
        assert train.resume(tmp_path, model=model).path == good
    with pytest.raises(NbtrainError, match=r"damaged|empty"):
        train.resume(torn, model=model)
    good.unlink()
    with pytest.warns(NbtrainWarning), pytest.raises(NbtrainError, match="every checkpoint"):
        train.resume(tmp_path, model=model)


def test_no_checkpoint_means_step_0_but_a_named_file_must_exist(tmp_path):
    assert train.latest_checkpoint(tmp_path / "none") is None
    resumed = train.resume(tmp_path / "none")
    assert (resumed.step, resumed.path, resumed.extra) == (0, None, {})
    with pytest.raises(FileNotFoundError):
        train.resume(tmp_path / "step-00000005.pt")
    with pytest.raises(NbtrainError, match=r"the path is None.*the folder"):
        train.resume(train.latest_checkpoint(tmp_path))


def test_saving_below_another_runs_last_step_warns_unless_that_file_is_torn(tmp_path):
    later = train.save_checkpoint(tmp_path, 100)
    with pytest.warns(NbtrainWarning, match=r"already holds step-00000100\.pt"):
        train.save_checkpoint(tmp_path, 5, keep=1)
    later.write_bytes(later.read_bytes()[:-100])
    train.save_checkpoint(tmp_path, 6)


def test_the_format_has_a_version(tmp_path):
    path = train.save_checkpoint(tmp_path, 1)
    # Plain torch reads it, with no trust and no nbtrain.
    code = (
        f"import sys, torch; print(torch.load({str(path)!r})['nbtrain_checkpoint'], 'nbtrain' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "1 False"
    torch.save(torch.load(path) | {"nbtrain_checkpoint": 2}, path)
    with pytest.raises(NbtrainError, match=r"format version 2.*upgrade nbtrain"):
        train.resume(path)
    torch.save(nn.Linear(1, 1).state_dict(), path)
    with pytest.raises(NbtrainError, match="load_weights"):
        train.resume(path)


def test_extras_and_a_schedule_come_back_without_trust(tmp_path):
    model = nn.Linear(1, 1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        torch.optim.SGD(model.parameters()), nbtrain.Schedule([0, 1, 4])
    )
    plain = {
        "best": np.float32(0.5),
        "types": (float, np.dtype("f4")),
        "args": argparse.Namespace(out=tmp_path),
        "config": {"a": [1], "b": [1]},
    }
    extra = plain | {"config": OmegaConf.create({"a": [1], "b": "${a}"}), "history": np.arange(3)}
    train.save_checkpoint(tmp_path, 1, model=torch.compile(model), scheduler=scheduler, extra=extra)
    for _ in range(2):
        extra = train.resume(tmp_path, model=model, scheduler=scheduler).extra
        assert {key: extra[key] for key in plain} == plain
        assert (type(extra["history"]), extra["history"].tolist()) == (np.ndarray, [0, 1, 2])
        train.save_checkpoint(tmp_path, 2, model=model, scheduler=scheduler, extra=extra)


def test_what_will_need_trust_is_said_when_saving(tmp_path):
    with pytest.warns(NbtrainWarning, match="fractions.Fraction, so resume will need trust=True"):
        train.save_checkpoint(tmp_path, 1, extra={"ratio": fractions.Fraction(1, 2)})
    with pytest.raises(NbtrainError, match="trust=True"):
        train.resume(tmp_path)
    assert train.resume(tmp_path, trust=True).extra == {"ratio": 0.5}


def test_parts_that_do_not_fit_are_named(tmp_path):
    model = nn.Linear(2, 2)
    train.save_checkpoint(tmp_path, 1, model=model, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(NbtrainError, match="has no ema; it holds model, optimizer"):
        train.resume(tmp_path, ema=model)
    with pytest.raises(NbtrainError, match="shapes in the model"):
        train.resume(tmp_path, model=nn.Linear(3, 2))
    with pytest.raises(NbtrainError, match=r"the optimizer in .* does not fit"):
        train.resume(tmp_path, optimizer=torch.optim.SGD([model.bias]))
    with pytest.raises(NbtrainError, match=r"epoch= is int.*extra="):
        train.save_checkpoint(tmp_path, 2, epoch=3)
    with pytest.raises(NbtrainError, match="keep=0"):
        train.save_checkpoint(tmp_path, 2, keep=0)


def test_a_sharded_model_is_refused_instead_of_saved_in_part(tmp_path):
    def work():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        model = nn.Linear(2, 2)
        model.weight = nn.Parameter(
            distribute_tensor(model.weight, init_device_mesh("cpu", (2,)), [Shard(0)])
        )
        with pytest.raises(NbtrainError) as caught:
            train.save_checkpoint(tmp_path, 1, model=model)
        return str(caught.value)

    assert all("torch.distributed.checkpoint" in message for message in spawn(work).results)


def test_every_cards_random_state_is_restored(tmp_path, card):
    torch.cuda.init()
    generators = torch.cuda.default_generators
    assert len(generators) > 1
    for seed, generator in enumerate(generators):
        generator.manual_seed(seed)
    train.save_checkpoint(tmp_path, 1)
    expected = [torch.rand(3, generator=generator).tolist() for generator in generators]
    train.resume(tmp_path)
    assert [torch.rand(3, generator=generator).tolist() for generator in generators] == expected


def test_cuda_is_started_first_so_that_a_queued_seed_cannot_undo_its_state(tmp_path, card, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "get_rng_state", lambda: torch.ones(1))
        train.save_checkpoint(tmp_path, 1)
    assert not card.started
    started = []
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *_: started.append(card.started))
    train.resume(tmp_path)
    assert started == [True]


def test_checkpoint_time_is_a_region(tmp_path):
    with quiet() as run:
        train.resume(train.save_checkpoint(tmp_path, 1))
    assert set(run.regions["path"]) == {"checkpoint", "resume"}
