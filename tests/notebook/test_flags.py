"""What the flags of all magics share."""

import pytest
from IPython.core.error import UsageError

from nbtrain.notebook import gputimeit, ranks


@pytest.mark.parametrize("flag", ["--help", "-h"])
@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%%gputime {}\nran = 1", "--lines"),
        ("%%gputime {}", "--lines"),
        ("%gputime {}", "--lines"),
        ("%%gputimeit {}", "untimed calls"),
        ("%gputimeit {}", "untimed calls"),
        ("%%ranks 2 {}\nran = 1", "--pull NAME"),
        ("%%ranks {}", "--pull NAME"),
        ("%gpumem {}", "--rows"),
        ("%gpufree {}", "old outputs"),
    ],
)
def test_help_is_printed_and_no_code_runs(shell, capsys, cell, words, flag):
    assert shell.run_cell(cell.format(flag)).success
    shown = capsys.readouterr()
    assert shown.out.startswith("usage: %")
    assert words in shown.out
    assert (shown.err, "ran" in shell.user_ns) == ("", False)


@pytest.mark.parametrize(
    ("cell", "mended"),
    [
        ("%%gputime -ops\n1", "--ops"),
        ("%gputime -ops 1", "--ops"),
        ("%%ranks 2 -ops\n1", "--ops"),
        ("%%ranks 2\n%%gputime -ops\n1", "--ops"),
        ("%%ranks 2 -pull model\n1", "--pull"),
        ("%gputimeit -output=x 1", "--output=x"),
        ("%gpumem -device cpu", "--device"),
    ],
)
def test_a_long_flag_with_one_dash_is_refused(shell, cell, mended):
    error = shell.run_cell(cell).error_in_exec

    assert isinstance(error, UsageError)
    assert f"needs two dashes: write {mended}\n" in str(error)


def test_a_short_flag_may_still_touch_its_value():
    flags, rest = gputimeit._flags("%gputimeit").split("-r3 -oresult -q f(x)")

    assert (flags.repeat, flags.output, flags.quiet, rest) == (3, "result", True, "f(x)")


@pytest.mark.parametrize(
    "line",
    ["2 --pull a b", "--pull a b 2", "--pull a,b 2 --lines", "--pull a 2 --pull b", "-o j 2 --pull a b"],
)
def test_the_number_of_ranks_may_stand_anywhere(line):
    flags = ranks._parse(line)

    assert (flags.nprocs, flags.pull) == (2, ["a", "b"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 --pull a 3", "given twice, as 2 and 3"),
        ("--pull 2", "needs the name of a variable"),
        ("2 --save runs/{missing}", "could not be filled in"),
    ],
)
def test_an_ambiguous_ranks_line_is_refused(line, message):
    with pytest.raises(UsageError, match=message):
        ranks._parse(line)


@pytest.mark.parametrize(
    ("line", "names", "code"),
    [
        ("--watch a b,c meter.avg", ["a", "b", "c", "meter.avg"], ""),
        ("--watch a b --total 5 --watch c # note", ["a", "b", "c"], "# note"),
        ("--watch a b train(model)", ["a", "b"], "train(model)"),
        ("--watch a loss = train()", ["a"], "loss = train()"),
        ("--watch a b for x in xs: fit(x)", ["a", "b"], "for x in xs: fit(x)"),
        ("--no-watch fit()", (), "fit()"),
    ],
)
def test_watch_takes_several_names_and_leaves_the_code(line, names, code):
    from nbtrain.notebook.gputime import _parser

    flags, rest = _parser().split(line)
    assert (flags.watch, rest) == (names, code)
