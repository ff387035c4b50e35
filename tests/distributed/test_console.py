import builtins
import io
import re
import sys

import pytest
import torch

from nbtrain import distributed

STAMP = r"\[\d\d:\d\d:\d\d\] "


def test_rank_0_prints_with_one_stamp_a_line_however_deep_the_blocks(launch, capsys):
    with distributed.main_only_print(), distributed.main_only_print():
        print("a", 1, sep="-", end="")
        print(" goes on")
        print("next", force=True)
    assert re.fullmatch(f"{STAMP}a-1 goes on\n{STAMP}next\n", capsys.readouterr().out)


@pytest.mark.parametrize("size", [2, 64])
def test_other_ranks_print_only_when_forced(launch, capsys, size):
    launch(RANK=1, WORLD_SIZE=size)
    with distributed.main_only_print():
        print("hidden")
        print("shown", force=True)
    assert re.fullmatch(r"\[[\d:]+ rank 1\] shown\n", capsys.readouterr().out)


def test_file_is_honoured(launch, capsys):
    buffer = io.StringIO()
    with distributed.main_only_print():
        print("data", file=buffer)
        print("trouble", file=sys.stderr)
    out, err = capsys.readouterr()
    assert (buffer.getvalue(), out) == ("data\n", "")
    assert re.fullmatch(f"{STAMP}trouble\n", err)


def test_print_can_still_be_found_by_its_name():
    with distributed.main_only_print():
        assert getattr(sys.modules[print.__module__], print.__name__) is print


def test_print_is_restored_after_an_error():
    original = builtins.print
    with pytest.raises(KeyError), distributed.main_only_print():
        raise KeyError
    assert builtins.print is original


def test_the_bar_shows_the_latest_postfix_on_rank_0(launch, monkeypatch):
    monkeypatch.setattr("tqdm.std.tqdm.monitor_interval", 0)
    shown, screen = {}, io.StringIO()
    for item in distributed.progress(range(3), postfix=shown, file=screen):
        shown["loss"] = torch.tensor(item / 4)
    assert re.search(r"3/3.*loss=0.5\]", screen.getvalue())


def test_other_ranks_get_the_iterable_itself(launch):
    launch(RANK=1, WORLD_SIZE=2)
    items = [1, 2]
    assert distributed.progress(items, postfix={}, desc="train") is items
