import gc
import math
import weakref
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import nbtrain
from nbtrain import NbtrainError, distributed
from nbtrain.train import (
    AverageMeter,
    DurationMeter,
    MemoryMeter,
    Metrics,
    Phase,
    ProgressMeter,
    average_metrics,
    format_duration,
)
from tests.jobs.support import spawn
from tests.loops import quiet


def test_last_weighted_mean_and_count():
    meter = AverageMeter("loss", fmt=".2f")
    assert math.isnan(meter.mean)
    assert math.isnan(meter.last)
    assert (meter.count, str(meter)) == (0, "loss –")
    meter.update(torch.tensor([1.0]), 3)
    meter.update(np.float32(5), weight=torch.tensor(1))
    meter.update(math.nan, weight=0)
    assert (meter.last, meter.mean, meter.count, str(meter)) == (5, 2, 4, "loss 5.00 (2.00)")
    meter.reset()
    meter.update(1, weight=0)
    assert math.isnan(meter.mean)


def test_a_meter_keeps_no_graph():
    meter, hidden = AverageMeter(), torch.ones(3, requires_grad=True) * 2
    alive = weakref.ref(hidden)
    meter.update(hidden.square().sum())
    del hidden
    gc.collect()
    assert alive() is None
    assert meter.mean == 12


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((torch.ones(2),), r"shape \[2\]"),
        (("low",), "'low'"),
        ((1, -1), "weight=-1"),
        ((1, math.nan), "weight=nan"),
    ],
)
def test_what_cannot_be_averaged_is_named(arguments, words):
    with pytest.raises(NbtrainError, match=words):
        AverageMeter().update(*arguments)


def test_on_a_card_updates_do_not_wait_and_count_past_float32(card):
    meter, metrics = AverageMeter("loss"), Metrics()
    value = torch.ones((), device="cuda", requires_grad=True) * 1
    many, one = (torch.full((), count, device="cuda") for count in (2**24, 1))
    with quiet():
        before = card.syncs
        for weight in (many, one, 1):
            meter.update(value, weight)
            metrics.update(loss=value, weight=weight)
        meter.update(value * math.nan, one * 0)
        meter.update(value, 1)
        value.detach().zero_()
        assert card.syncs == before
    assert (meter.last, meter.mean, meter.count) == (1, 1, 2**24 + 3)
    assert metrics.compute() == {"loss": 1}


def test_memory_is_per_iteration_in_bytes_and_spares_an_enclosing_measurement(card):
    card.allocate(512)
    meter = MemoryMeter("memory")
    assert (meter.last_bytes, meter.mean_bytes, meter.peak_bytes) == (None, None, None)
    with nbtrain.timed() as outer:
        card.allocate(900_000_000)
        with meter:
            card.allocate(300_000_000)
        with meter:
            for size in (200_000_000, 100_000_000):
                card.allocate(size)
                meter.update()
    assert str(meter) == "memory 100 MB (mean 200 MB, peak 300 MB)"
    assert meter.count == 3
    assert outer.peak_bytes >= 900_000_000


def test_memory_on_the_cpu():
    meter = MemoryMeter(device="cpu")
    with meter:
        meter.update()
        idle = meter.last_bytes
        held = torch.ones(25_000_000)
        meter.update()
    assert meter.peak_bytes - idle > 0.8 * held.nbytes
    with pytest.raises(NbtrainError, match="with meter"):
        meter.update()


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (59, "59.0 s"),
        (0.25, "250 ms"),
        (61, "1 min 01 s"),
        (timedelta(days=1, hours=2), "26 h 00 min"),
        (None, "–"),
    ],
)
def test_durations_read_in_their_natural_unit(seconds, text):
    assert format_duration(seconds) == text


def test_a_duration_is_set_added_to_and_timed(ticking):
    meter = DurationMeter("waiting")
    meter.set(50)
    meter.add(timedelta(seconds=6))
    with meter, meter:
        ticking.wait(3000)
    assert (meter.seconds, str(meter)) == (pytest.approx(59), "waiting 59.0 s")


def test_a_synchronised_duration_includes_the_cards_work(card):
    card.allocate(512)
    with DurationMeter() as host, DurationMeter(sync=True) as both, DurationMeter() as launch:
        card.kernel(40)
    assert (launch.seconds, both.seconds, host.seconds) == pytest.approx((0, 0.04, 0.04))


def test_a_progress_line(ticking, capsys):
    class Accuracy:
        def compute(self):
            return torch.tensor(0.75)

    loss, metrics = AverageMeter("loss"), Metrics()
    loss.update(0.5)
    metrics.update(f1=0.25)
    progress = ProgressMeter(range(500), [loss, Accuracy(), metrics], prefix="Epoch 3", start=2)
    ticking.wait(1000)
    progress.display(12)
    assert (
        capsys.readouterr().out == "Epoch 3 [ 12/500]  loss 0.5 (0.5)  Accuracy 0.75  f1 0.25  ETA 48.8 s\n"
    )
    assert ProgressMeter(9, {"top1": Accuracy()}).line(9) == "[9/9]  top1 0.75"


def test_an_unknown_length_has_no_eta():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield 1

    for total in (None, iter([1]), torch.utils.data.DataLoader(Stream())):
        assert ProgressMeter(total).line(12) == "[12/?]"


@pytest.mark.frameworks
def test_a_progress_line_takes_torchmetrics():
    accuracy = pytest.importorskip("torchmetrics.classification").BinaryAccuracy()
    accuracy.update(torch.tensor([1, 0]), torch.tensor([1, 1]))
    assert ProgressMeter(1, [accuracy]).line(1) == "[1/1]  BinaryAccuracy 0.5"


def test_means_are_not_floored():
    batches = [
        {"loss": 0.4, "hits": 1},
        {"loss": torch.tensor(0.6, dtype=torch.float64), "hits": 2, "rare": 7},
    ]
    assert average_metrics(iter(batches)) == {"loss": 0.5, "hits": 1.5, "rare": 7}
    assert average_metrics(batches, weights=[3, 1])["hits"] == 1.25
    assert average_metrics([]) == {}
    metrics = Metrics()
    for batch in batches:
        metrics.update(batch)
    assert metrics.compute() == metrics.compute() == average_metrics(batches)
    metrics.reset()
    assert metrics.compute() == {}


def uneven_metrics():
    metrics = Metrics()
    if distributed.rank() == 0:
        metrics.update(loss=0.4, accuracy=1.0)
        metrics.update(huge=0.0, weight=2**24)
    else:
        metrics.update(only=3, accuracy=0.0, weight=3)
        metrics.update(loss=0.6, huge=1.0)
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reductions,
    ):
        means = metrics.compute()
    metrics.reset()
    metrics.update({f"class {index}": index for index in range(500 * distributed.rank())})
    return list(means.items()), gathers.call_count + reductions.call_count, len(metrics.compute())


def test_ranks_with_different_tags_and_order_agree_after_one_collective():
    means = [("loss", 0.5), ("accuracy", 0.25), ("huge", 1 / (2**24 + 1)), ("only", 3)]
    assert spawn(uneven_metrics).results == [(means, 1, 500)] * 2


def test_a_phase_is_text():
    assert (f"{Phase.VAL}/loss", str(Phase.TRAIN), Phase("val"), Phase.VAL) == (
        "val/loss",
        "train",
        Phase.VAL,
        "val",
    )


def test_in_a_profile_named_meters_and_metrics_log_themselves():
    meters = [AverageMeter("accuracy"), AverageMeter("data_ms"), AverageMeter()]
    metrics, waiting, memory = Metrics(Phase.VAL), DurationMeter("waiting"), MemoryMeter("memory")
    with quiet() as run:
        for step in nbtrain.steps(range(2)):
            with memory:
                for meter in meters:
                    meter.update(step)
            waiting.add(2)
            metrics.update(loss=step, weight=1 + 2 * step)
            metrics.compute()
    logged = run.metrics.groupby("name")["value"].apply(list).to_dict()
    assert logged.pop("memory")[-1] == memory.last_bytes
    assert logged == {
        "accuracy": [0, 1],
        "meter/data_ms": [0, 1],
        "waiting": [2, 2],
        "val/loss": [0, 1],
        "val/loss_mean": [0, 0.75],
    }
