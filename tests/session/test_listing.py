"""`nbtrain.runs`, `nbtrain list`, and the commands' JSON."""

import json

import pytest

import nbtrain
from nbtrain.cli import main
from nbtrain.record.writer import save_record
from tests.records import STARTED, make_record


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, later, lr, data in (("runs/b/0001", 0, 0.1, 21), ("runs/a", 60, 0.01, 1)):
        options = {"config": {"lr": lr}, "meta": {"created": STARTED + later}, "phases": {"data": data}}
        save_record(make_record(noise=0, metrics=["accuracy", "name"], **options), folder)


def printed(capsys, *arguments):
    assert main(arguments) == 0
    return capsys.readouterr().out


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_runs_has_a_row_for_each_run_with_the_oldest_first(saved):
    table = nbtrain.runs("runs")
    assert list(table.columns[:5]) == ["path", "name", "started", "status", "steps"]
    assert list(table.path) == ["runs/b/0001", "runs/a"]
    assert [each.timestamp() for each in table.started] == [STARTED, STARTED + 60]
    assert list(table.step_ms) == pytest.approx([40, 20])
    assert list(table.samples_per_second) == pytest.approx([800, 1600])
    assert list(table["config.lr"]) == [0.1, 0.01]
    last = nbtrain.load(table.path[0]).steps.iloc[-1]
    assert (table.accuracy[0], table["logged/name"][0]) == (last["accuracy"], last["name"])
    assert list(nbtrain.runs("runs/a").path) == ["runs/a"]


def test_a_damaged_run_does_not_hide_the_others(saved, tmp_path):
    (tmp_path / "runs/a/nbtrain.json").write_text("{")
    with pytest.warns(nbtrain.NbtrainWarning, match="runs/a"):
        assert list(nbtrain.runs("runs").path) == ["runs/b/0001"]


def test_a_folder_without_runs_is_empty_and_a_missing_one_is_an_error(tmp_path, capsys):
    assert len(nbtrain.runs(tmp_path).steps) == 0
    assert "There is no saved run in" in printed(capsys, "list", str(tmp_path))
    assert strict(printed(capsys, "list", str(tmp_path), "--json")) == []
    with pytest.raises(nbtrain.NbtrainError, match="typo does not exist; pass the folder"):
        nbtrain.runs(tmp_path / "typo")


def test_list_shows_the_settings_that_differ(saved, capsys):
    header, first, second = printed(capsys, "list", "runs").splitlines()[2:]
    assert header.split()[-3:] == ["config.lr", "accuracy", "name"]
    assert first.startswith("runs/b/0001")
    assert "20.0 ms" in second


def test_json_is_all_that_the_commands_print(saved, capsys):
    report = strict(printed(capsys, "report", "runs/a", "--json", "--trace", "trace.json"))
    assert report == nbtrain.load("runs/a").summary()
    assert [row["config.lr"] for row in strict(printed(capsys, "list", "runs", "--json"))] == [0.1, 0.01]
    comparison = strict(printed(capsys, "compare", "runs/b", "runs/a", "--json"))
    assert (comparison["verdict"], comparison["speedup"]) == ("faster", pytest.approx(2))
    assert [row["name"] for row in comparison["table"]] == ["runs/b", "runs/a"]
