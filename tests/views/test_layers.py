"""The rows and the cells of the heat map."""

import numpy as np
import pytest

from nbtrain.record.model import RankRecord, Record
from nbtrain.views.charts.frame import frame_of
from nbtrain.views.charts.heat_map import MAX_COLUMNS, MAX_ROWS, group_layers, short_labels


def transformer(blocks):
    parts = [f"{part}.{kind}" for part in ("norm", "attn.qkv", "attn.out", "mlp.0", "mlp.2") for kind in "wb"]
    return ["embed.w", *(f"model.layers.{n}.{part}" for n in range(blocks) for part in parts), "head.w"]


def rows(names):
    return list(dict.fromkeys(group_layers(names).values()))


def test_a_small_model_has_a_row_for_each_tensor():
    assert rows(["0.weight", "0.bias", "scale"]) == ["0.weight", "0.bias", "scale"]


def test_a_larger_model_has_the_finest_level_of_modules_that_fits():
    assert rows(transformer(2))[:3] == ["embed", "model.layers.0.norm", "model.layers.0.attn.qkv"]
    assert rows(transformer(24)) == ["embed", *(f"model.layers.{n}" for n in range(24)), "head"]


def test_a_thousand_tensors_are_cut_into_ranges_of_blocks():
    assert rows(transformer(100)) == [
        "embed",
        *(f"model.layers.{n}–{n + 3}" for n in range(0, 100, 4)),
        "head",
    ]


@pytest.mark.parametrize("pattern", ["{}", "{}.weight", "params.{}", "tower{}.a.b.weight", "net.t{0}.{0}.w"])
def test_any_naming_gives_a_readable_number_of_rows(pattern):
    assert MAX_ROWS // 3 <= len(rows([pattern.format(n) for n in range(1000)])) <= MAX_ROWS


def test_a_cell_is_the_norm_over_its_tensors_and_the_geometric_mean_of_their_ratios():
    record = Record(ranks=[RankRecord()])
    table = record.ranks[0]["grad_norms"]
    for step in (0, 10):
        for layer in range(7):
            table.append((step, f"{layer}.weight", 3.0, 1e-2))
            # A frame may be taken between any two rows, and the groups change as the names come in.
            frame_of(record)
            table.append((step, f"{layer}.bias", np.nan if (step, layer) == (10, 2) else 4.0, 1e-4))
    heat = frame_of(record).heat
    assert (heat.rows, heat.tensors, heat.x.tolist()) == (list("0123456"), [2] * 7, [0, 10])
    assert heat.grad_norm.tolist() == [[5, np.inf if layer == 2 else 5] for layer in range(7)]
    assert heat.update_ratio == pytest.approx(1e-3)


def test_a_long_run_has_a_bounded_number_of_columns():
    record = Record(ranks=[RankRecord()])
    steps = np.arange(0, 100_000, 10)
    norms = np.full(len(steps), 2.0)
    record.ranks[0]["grad_norms"].extend({"step": steps, "layer": ["w"] * len(steps), "grad_norm": norms})
    heat = frame_of(record).heat
    assert len(heat.x) <= MAX_COLUMNS
    assert (heat.grad_norm == 2).all()
    assert heat.update_ratio is None


def test_short_labels_keep_block_numbers_and_what_tells_rows_apart():
    names = [
        f"model.{side}.layers.{n}.self_attention.out_proj" for side in ("encoder", "decoder") for n in (0, 11)
    ]
    assert short_labels([*names, "model.head"]) == [
        "…encoder…0…out_proj",
        "…encoder…11…out_proj",
        "…decoder…0…out_proj",
        "…decoder…11…out_proj",
        "model.head",
    ]
    assert len(short_labels(["w" * 500])[0]) == 40
