"""`%gputime --on`, `--baseline`, and the line that advice points at, in a real kernel."""

import re

import pytest

pytestmark = pytest.mark.kernel

SETUP = """
import asyncio, os, time, torch
from torch.utils.data import DataLoader
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def one(x=torch.ones(2)):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
"""
LOOP = """\
for epoch in range(3):
    for x in DataLoader(torch.ones(8, 2), 2):
        one(x)
    score = epoch / 2
    print(score)
print(score + 0.25)"""


@pytest.fixture(scope="module")
def prepared(shared_kernel):
    shared_kernel.ok(SETUP)
    return shared_kernel


@pytest.fixture
def notebook(prepared):
    yield prepared
    prepared.ok("%gputime --off\nglobals().pop('gputime_runs', None);")


def reports(reply):
    return sum("nbt-report" in bundle.get("text/html", "") for bundle in reply.displays)


def outputs(reply):
    """All that the cell sent, less its number."""
    shown = (reply.stdout, reply.stderr, reply.result, reply.of("display_data"), reply.error, reply.traceback)
    return re.sub(r"In ?\[\d+\]|ipython-input-[\w-]+|ipykernel_\d+/\d+", "", repr((reply.status, *shown)))


def test_nbtrain_needs_no_import_for_the_calls_that_reports_advise(notebook):
    assert notebook.value("callable(nbtrain.last_run)")
    assert "nbtrain" not in notebook.ok("%who").stdout


def test_a_cell_that_does_not_train_is_unchanged_and_leaves_nothing(notebook):
    cells = [
        "print('hi'); display(3); 1 + 1",
        "41 + 1;",
        "def f(): return 1 / 0\nf()",
        "for",
        "await asyncio.sleep(0, 5)",
        "%%capture caught\nprint('inside')",
        "%%writefile note.txt\ntext",
        "!echo shell",
        "%nothing",
        "with torch.no_grad():\n    for x in DataLoader(torch.ones(8, 2)): model(x)",
        "model(torch.ones(2)).sum().backward()",
        "# nothing",
    ]
    notebook.ok("%%gputime -o earlier --no-report\none()\nopen('note.txt', 'w').close()")
    plain = [outputs(notebook.run(cell)) for cell in cells]
    assert "last 10 runs are in the list gputime_runs" in notebook.ok("%gputime --on --save unused").stdout
    assert [outputs(notebook.run(cell)) for cell in cells] == plain
    assert notebook.value("nbtrain.last_run() is earlier, gputime_runs, os.listdir('unused')") == (
        True,
        [],
        [],
    )


def test_a_cell_that_trains_gets_what_the_magic_would_give(notebook):
    facts = (
        "len(run.steps), run.total_steps, run.metrics.groupby('name').value.agg(list).to_dict(),"
        "run.meta['ranks'][0]['total_epochs']"
    )
    notebook.ok(f"%%gputime -o run\n{LOOP}")
    expected = notebook.value(facts)
    notebook.ok("%gputime --on --save kept")
    reply = notebook.ok(f"{LOOP}\n'result'")
    assert (reports(reply), reply.result, reply.stdout) == (1, "'result'", "0.0\n0.5\n1.0\n1.25\n")
    notebook.ok("run, = gputime_runs")
    assert notebook.value(facts) == expected == (12, 12, {"score": [0.0, 0.5, 1.0]}, 3)
    assert notebook.value("run.meta['options']['grad_norms'], run is nbtrain.last_run()") == ("sampled", True)
    assert notebook.value("run.meta['name']") == f"cell {reply.of('execute_input')[0]['execution_count']}"
    assert notebook.value("len(nbtrain.load('kept').steps), nbtrain.load('kept').status") == (12, "finished")


def test_the_dashboard_comes_while_it_trains_and_an_interrupt_keeps_the_run(notebook):
    notebook.ok("%gputime --on --live text")
    cell = "for i in range(10**9):\n    one(); time.sleep(0.01)\n    if i == 150: print('ready', flush=True)"
    reply = notebook.run(cell, interrupt_on="ready")
    assert (reply.error, reports(reply)) == ("KeyboardInterrupt", 1)
    assert re.match(r"cell \d+: step \d+", reply.displays[0]["text/plain"])
    assert notebook.run("one()\n1 / 0").error == "ZeroDivisionError"
    assert notebook.value("[run.status for run in gputime_runs]") == ["interrupted", "failed"]


def test_no_live_view_comes_back_after_the_report(notebook):
    notebook.ok("%gputime --on --live widget")
    reply = notebook.ok("for _ in range(70): one(); time.sleep(0.01)")
    assert "widget-view" in repr(reply.displays[0])
    assert "nbt-report" in reply.displays[-1]["text/html"]


def test_a_cell_with_a_profile_of_its_own_gets_only_that(notebook):
    notebook.ok("def profiled():\n    with nbtrain.profile('own'): one()")
    notebook.ok("%gputime --on")
    for cell in ("%%gputime --name own\none()", "%gputime --name own one()", "profiled()"):
        assert reports(notebook.ok(cell)) == 1
        assert notebook.value("nbtrain.last_run().meta['name'], gputime_runs") == ("own", [])
    assert not notebook.ok("%%capture\none()").displays
    assert reports(notebook.ok("%%time\none()")) == 1


def test_turning_it_on_again_says_that_the_earlier_flags_are_gone(notebook):
    assert "no longer apply" not in notebook.ok("%gputime --on --save first").stdout
    notebook.ok("one()")
    assert "flags of the earlier --on no longer apply" in notebook.ok("%gputime --on").stdout
    notebook.ok("one()")
    assert notebook.value("[run.path is not None for run in gputime_runs]") == [True, False]


def test_only_the_recent_runs_are_kept_and_off_leaves_no_hook(notebook):
    hooks = "len(get_ipython().events.callbacks['post_run_cell']), repr(torch.Tensor.backward)"
    before = notebook.value(hooks)
    notebook.ok("%gputime --on")
    notebook.ok("%reload_ext nbtrain\n%gputime --on --no-report --baseline -o mine")
    for count in range(1, 13):
        notebook.ok(f"for _ in range({count}): one()")
    assert "no longer" in notebook.ok("%gputime --off").stdout
    assert not notebook.ok("one()").displays
    assert notebook.value("[len(run.steps) for run in mine]") == list(range(3, 13))
    assert notebook.value("mine[-1].meta['baseline']['name'] == mine[-2].meta['name']")
    assert notebook.value(hooks) == before


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%gputime --on --memory lots", "lots"),
        ("%gputime --on one()", "is not a flag"),
        ("%gputime --on --off", "not allowed"),
        ("%%gputime --on\none()", "with one %"),
        ("%gputime --on --save kernel.json/runs", "choose another folder"),
        ("%%gputime --baseline nowhere\none()", "neither a variable nor a folder"),
        ("%%gputime --baseline model\none()", "is not a run"),
    ],
)
def test_wrong_flags_are_refused_at_once(notebook, cell, words):
    assert words in notebook.run(cell).stderr
    assert not notebook.ok("one()").displays


def test_a_baseline_is_a_variable_a_folder_or_the_last_run(notebook):
    notebook.ok("%%gputime -o first --no-report --save 'old runs'\none()\none()")
    notebook.ok("runs = [first]")
    name = "nbtrain.last_run().meta['baseline']['name']"
    for given in ("first", "runs[-1]", "'old runs'"):
        notebook.ok(f"%gputime --no-report --name {len(given)} --baseline {given} one()")
        assert notebook.value(name) == "first"
    notebook.ok("%gputime --no-report --baseline one()")
    assert notebook.value(name) == "10"


def test_a_loader_from_an_earlier_cell_is_found_at_its_latest_line(notebook):
    notebook.ok("loader = DataLoader(torch.ones(8, 2), 4)")
    made = notebook.ok("%%time\nrows = torch.ones(8, 2)\nloader = DataLoader(\n    rows, batch_size=4\n)")
    notebook.run("1 / 0\nother = DataLoader(rows, batch_size=4)")
    notebook.ok("%%gputime --no-report\nfor x in loader: one(x)")
    assert notebook.value("nbtrain.last_run().meta['ranks'][0]['loaders'][0]['definition']") == {
        "location": f"cell {made.of('execute_input')[0]['execution_count']}, line 3",
        "code": "loader = DataLoader(rows, batch_size=4)",
    }
