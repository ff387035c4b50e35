"""Bad arguments of `tune`, `%%gputune` and `nbtrain tune` are named before any process starts."""

import pytest
from IPython.core.error import UsageError

import nbtrain
from nbtrain.cli import main
from nbtrain.tuning.tuner import _bytes


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (None, {}, r"fn is None; pass the function itself"),
        (lambda model: None, {}, r"missing a required argument: 'model'.*lambda: train\(model\)"),
        (print, {"goal": "fast"}, 'pass "speed" or "memory"'),
        (
            print,
            {"settings": ["workers"]},
            "'workers', which is not a setting for speed; choose from num_workers",
        ),
        (
            print,
            {"settings": ["compile"], "goal": "memory"},
            "choose from batch_size, checkpointing, autocast",
        ),
        (print, {"settings": []}, "settings is empty"),
        (print, {"settings": {"num_workers": 4}}, "pass a list of names"),
        (print, {"memory_limit": 4}, "memory_limit=4; pass at least 1 MB"),
        (print, {"memory_limit": "lots"}, '"4GB"'),
        (print, {"time_limit": 0}, "time_limit=0"),
        (print, {"time_limit": float("nan")}, "time_limit=nan"),
        (print, {"device": "tpu"}, "device='tpu'"),
        (print, {"live": "table"}, "live='table'"),
    ],
)
def test_bad_arguments_are_named(fn, options, message):
    with pytest.raises(nbtrain.NbtrainError, match=message):
        nbtrain.tune(fn, **options)


def test_a_memory_limit_is_bytes_or_text():
    texts = ["4GB", " 1.5 gb", "500M", "2GiB", "4e9", "3000000"]

    assert [_bytes(text) for text in [*texts, 2e9]] == [4e9, 1.5e9, 5e8, 2**31, 4e9, 3e6, 2e9]


@pytest.mark.parametrize(
    ("line", "cell", "message"),
    [
        ("--goal fast", "pass", "invalid choice"),
        ("--settings compile threads", "pass", "'threads' is not a flag.*commas between settings"),
        ("--settings compile,thread", "pass", "'thread', which is not a setting"),
        ("", "await train()", "no event loop"),
        ("", "!ls", "trials have no IPython; move magics and ! commands"),
    ],
)
def test_the_magic_explains_bad_flags(shell, line, cell, message):
    with pytest.raises(UsageError, match=message):
        shell.run_cell_magic("gputune", line, cell)


def test_the_command_names_a_missing_script(capsys):
    assert main(["tune", "missing.py"]) == 2
    assert "cannot read the script missing.py" in capsys.readouterr().err
