import json
import math
import re
import sys

import pytest
import torch
import yaml
from omegaconf import OmegaConf

import nbtrain
from nbtrain import NbtrainError, NbtrainWarning, train
from tests.jobs.support import spawn
from tests.loops import quiet

CLEAN = """name: café
optimizer:
  lr: 0.0001
  betas: [0.9, 0.99]
epochs: 3
steps: ${times:${epochs},100}
"""
VALUES = {"name": "café", "optimizer": {"lr": 1e-4, "betas": [0.9, 0.99]}, "epochs": 3, "steps": 300}


@pytest.fixture(autouse=True)
def _no_resolvers():
    OmegaConf.clear_resolvers()
    yield
    OmegaConf.clear_resolvers()


@pytest.fixture
def load(tmp_path):
    def load(content, *more, **options):
        path = tmp_path / "train.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return train.load_config(path, *more, **options)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", ".1E-3"),
        "\n\n---\n" + CLEAN.replace("\n", "  \n\n \t\n\t# note\n"),
        CLEAN.replace(": ", ":\t").rstrip(),
        json.dumps(VALUES, indent="\t"),
    ],
)
def test_a_config_as_people_save_it_reads_like_a_clean_one(load, content):
    assert load(content) == VALUES


def test_json_keeps_its_own_escapes_and_a_block_of_text_its_spaces(load):
    values = {"name": "run \U0001f680", "clip": float("inf")}
    assert load(json.dumps(values)) == values
    assert load("notes: |\n  Note:\u00a0text").notes == "Note:\u00a0text"


def test_a_legacy_encoding_is_read_with_a_warning(load):
    with pytest.warns(NbtrainWarning, match=r"train\.yaml: not UTF-8"):
        assert load(CLEAN.encode("cp1252")) == VALUES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["é", "½", "½ €", "±°×", "══════", "Ã©", "学习 🚀"])
def test_short_or_odd_text_is_not_taken_for_another_encoding(load, text, encoding):
    assert load(f"encoding: cp1252\na: {text}".encode(encoding)) == {"encoding": "cp1252", "a": text}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_file_is_an_empty_config(load, encoding):
    assert load("".encode(encoding)) == {}


def test_endless_nesting_does_not_crash_the_parser(load):
    with pytest.raises(NbtrainError, match=r"train\.yaml.*nest"):
        load("a: " + "[" * 100_000)


def test_bytes_that_are_no_text_are_refused(load):
    with pytest.raises(NbtrainError, match="save the config as UTF-8"):
        load(b"a: \x81\x8d\xff")


@pytest.mark.parametrize(
    ("typed", "value", "legacy"),
    [("00100", 100, 64), ("-010", -10, -8), ("12:30", "12:30", 750), ("1:30.5", "1:30.5", 90.5)],
)
def test_octal_and_base_60_are_read_as_typed_with_a_warning(load, typed, value, legacy):
    with pytest.warns(NbtrainWarning, match=f"train.yaml, line 2: {typed} is read as .* reads {legacy};"):
        assert load(f"a: 1\nb: [{typed}]").b == [value]
    with pytest.warns(NbtrainWarning, match=f"the override of a: {typed} is read as"):
        assert load("a: 1", overrides=f"a={typed}").a == value


def test_numbers_with_one_meaning_give_no_warning(load):
    config = load("a: [0, 007, 0x10, 1_000, 00.5, '00100', .inf, -0]\nb: .nan", overrides=["c=", "d=[1, x]"])
    assert (config.a, config.c, config.d) == ([0, 7, 16, 1000, 0.5, "00100", math.inf, 0], None, [1, "x"])
    assert math.isnan(config.b)


@pytest.mark.parametrize(
    "content",
    [
        '{"lr": 1, /* size */ "url": "http://a/*b*/ // c"}',
        '// it\'s for "tests"\n{\n"lr": 1 // rate\n, "url": /* a\nb */ "http://a/*b*/ // c"}',
        '{"lr": 1,// rate\n "url": "http://a/*b*/ // c", # and a comma too many\n}',
        "lr: 1\nurl: http://a/*b*/ // c",
    ],
)
def test_comments_in_json_are_no_part_of_keys_or_values(load, content):
    assert load(content) == {"lr": 1, "url": "http://a/*b*/ // c"}


def growing(first, later):
    return "\n".join([first, *(later.format(now=n, before=n - 1) for n in range(1, 40))])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("  betas", "\tbetas"), "line 4: .*tab"),
        (CLEAN.replace("  lr", "\tlr"), "line 3: .*tab"),
        (CLEAN.replace("  lr", "\u00a0\u00a0lr"), r"line 4: .*line 3 is '\\xa0\\xa0lr"),
        (CLEAN.replace("0.99", "'${beta2}'"), r"line 4: optimizer.betas.1: .*'beta2' not found"),
        (CLEAN.replace("${epochs}", "epochs"), "line 6: steps: 'epochs' is not a number"),
        (CLEAN.replace("100}", "100"), "line 6: steps: a reference is not of the form"),
        (CLEAN.replace("epochs: ", "epochs:\u00a0"), r"line 6: .*line 5 is 'epochs:\\xa03'"),
        (CLEAN.replace("name: ", "name:\u00a0"), r"line 2: .*line 1 is 'name:\\xa0caf"),
        ("data:\n  root:\u00a0/images", "line 2: U\\+00A0"),
        (f"```yaml\n{CLEAN}```", "line 1: .*line 1 is '```yaml'"),
        ('// settings\n{"a": 1, /* two\nlines */\n "b": "${c}"}', "line 4: b: "),
        ('{"a": 1,\n "b": "${c}"}', "line 2: b: "),
        (CLEAN + "epochs: 4", "line 7: epochs is already set on line 5"),
        (CLEAN.replace("0.99]", "0.99"), "line 5: .*line 4 is '  betas"),
        (CLEAN + "a: \x01", "line 7: .*control character"),
        (CLEAN + "a: *nowhere", "line 7: .*undefined alias"),
        (CLEAN + "a: !!python/name:os.getcwd", "line 7: .*constructor"),
        (CLEAN + "a: !!int x", "line 7: "),
        ("just words", "line 1: expected lines of the form"),
        ("a: ${b}\nb: ${a}", "line 1: a: "),
        ("a:\n  b: ${c}\nc:\n  d: ${a}", r"line \d: .*circle"),
        ("a: ???\nb: ${a}", "line 2: b: "),
        ("a: ${divide:1,0}", "line 1: a: division by zero"),
        ("a: ${pow:9,${pow:9,9}}", "line 1: a: .*too large"),
        ("a: ${range:1000000000000}", "line 1: a: .*more than"),
        ("a: &a [1, *a]", "line 1: its aliases"),
        (
            growing("k0: &k0 [1, 1]", "k{now}: &k{now} [*k{before}, *k{before}]"),
            r"line 1\d: its aliases",
        ),
        (growing("k0: x", "k{now}: ${{k{before}}}${{k{before}}}"), r"line 1\d: k1\d: its references expand"),
        ("a: " + "[" * 60 + "]" * 60, "line 1: .*nest"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_fault_gives_the_place(load, content, words):
    with pytest.raises(NbtrainError, match=f"train.yaml, {words}"):
        load(content)


def test_anchors_dates_missing_values_and_escapes(load):
    config = load("a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}\nday: 2024-01-02\nkey: ???\nraw: \\${a}")
    assert (config.b, config.day, config.raw) == ({"x": 1, "y": 3}, "2024-01-02", "${a}")
    assert OmegaConf.is_missing(config, "key")
    assert load("# nothing yet\n") == {}


def test_later_sources_and_overrides_win_before_references_are_followed(load):
    config = load(CLEAN, {"epochs": 4, "optimizer": {"lr": 1}}, overrides=["epochs=5", "optimizer.eps=1e-8"])
    assert (config.steps, config.optimizer) == (500, {"lr": 1, "betas": [0.9, 0.99], "eps": 1e-8})
    assert load(CLEAN, overrides={"optimizer.betas.0": 0.5}).optimizer.betas == [0.5, 0.99]
    lazy = load(CLEAN, resolve=False)
    lazy.epochs = 7
    assert lazy.steps == 700
    with pytest.raises(NbtrainError, match="the override of epochs: epochs: "):
        load("epochs: 1", overrides="epochs=${no}")
    with pytest.raises(NbtrainError, match="key=value"):
        load(CLEAN, overrides=["epochs"])


def test_a_loaded_config_works_on_ranks(load):
    config = load(CLEAN)
    assert spawn(lambda: config.steps).results == [300, 300]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("add:1,2,0.5", 3.5),
        ("subtract:5,7", -2),
        ("times:4294967296,4294967296,3", 3 * 2**64),
        ("times:'1e-4',2", 2e-4),
        ("divide:7,2", 3.5),
        ("pow:2,70", 2**70),
        ("range:3", [0, 1, 2]),
        ("range:1,6,2", [1, 3, 5]),
        ("int:1e3", 1000),
        ("ceil_int:${divide:7,2}", 4),
        ("merge:${a},${b}", {"x": 1, "y": 1, "z": 3}),
    ],
)
def test_resolvers(expression, value):
    config = train.load_config(
        {"a": {"x": 1, "y": 2}, "b": {"y": "${a.x}", "z": 3}, "v": f"${{{expression}}}"}
    )
    result = OmegaConf.to_container(config)["v"]
    assert (result, type(result)) == (value, type(value))


@pytest.mark.filterwarnings("error")
def test_registering_twice_is_harmless_and_importing_is_opt_in(load):
    text = "layer: ${get_class:torch.nn.Linear}\nact: ${get_method:torch.nn.functional.relu}"
    train.register_resolvers()
    train.register_resolvers()
    with pytest.raises(NbtrainError, match=r"line 1: layer: .*register_resolvers\(imports=True\)"):
        load(text)
    train.register_resolvers(imports=True)
    config = load(text)
    assert (config.layer, config.act) == (torch.nn.Linear, torch.nn.functional.relu)
    assert train.format_config(config) == "layer: Linear\nact: relu\n"
    with pytest.raises(NbtrainError, match="name a class"):
        load("a: ${get_class:math.pi}")


def test_a_missing_file_and_a_missing_extra(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"none\.yaml"):
        train.load_config(tmp_path / "none.yaml")
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    for call in (lambda: train.load_config({}), train.register_resolvers, lambda: train.format_config({})):
        with pytest.raises(NbtrainError, match="pip install omegaconf"):
            call()


def test_the_display_form_is_yaml_in_the_same_order(load):
    shown = train.format_config(load(CLEAN + "hf_token: abc123\ndict_key: images", resolve=False))
    assert shown.startswith("name: café\n")
    assert yaml.safe_load(shown) == VALUES | {"hf_token": "<redacted>", "dict_key": "images"}


@pytest.mark.parametrize("kind", [dict, OmegaConf.create])
def test_keys_are_collected_through_nested_lists(kind):
    def loader(key):
        return {"collate": {"_target_": "data.collate_fn", "dict_key": key}}

    config = kind(
        {
            "train": [[loader("a")], [[loader("b")], "text"]],
            "other": {"_target_": "data.Sampler", "dict_key": "no"},
            "wrapped": {"_target_": "collate_fn_of", "parts": [{"dict_key": "c"}]},
        }
    )
    assert train.collect_keys(config, "collate_fn") == ["a", "b", "c"]


def test_a_run_name_reads_well():
    config = OmegaConf.create({"model": {"dims": [8, 16]}, "lr": 3e-4, "api_key": "abc", "again": "${lr}"})
    assert train.run_name(config) == "again=0.0003_lr=0.0003_model.dims=8+16"
    assert train.run_name(config, ["model", "lr"]) == "model.dims=8+16_lr=0.0003"
    assert train.run_name({}) == "run"
    with pytest.raises(NbtrainError, match="no key 'mode'"):
        train.run_name(config, "mode")


def test_run_names_are_safe_folders_and_stay_apart(tmp_path):
    values = [
        "../up",
        "a/b",
        "a\\b",
        "a b",
        "a:b",
        "é",
        "e",
        "学习",
        "x" * 500,
        "x" * 501,
        [[1], [2]],
        [[1, 2]],
        "a.",
    ]
    for value in values:
        name = train.run_name({"data": value})
        assert re.fullmatch(r"\w[\w.=+-]{0,98}\w", name, re.ASCII)
        (tmp_path / name).mkdir()
    assert len(list(tmp_path.iterdir())) == len(values)


def test_no_secret_reaches_the_environment_a_report_or_a_saved_run(tmp_path, monkeypatch, load):
    monkeypatch.setenv("HF_TOKEN", "sesame1")
    monkeypatch.setenv("NCCL_SECRET", "sesame2")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "sesame3", "--lr", "0.1"])
    config = load(CLEAN + "hub: {token: '${oc.env:HF_TOKEN}'}\nurl: postgres://me:sesame4@localhost/runs")
    with quiet(config=config, save=tmp_path / "runs") as run:
        nbtrain.step()
    environment = train.environment()
    assert (environment["torch"], environment["devices"][0]) == (torch.__version__, "cpu")
    assert environment["variables"]["NCCL_DEBUG"] == "INFO"
    assert run.meta["environment"] == environment
    assert run.meta["config"]["optimizer"] == VALUES["optimizer"]
    run.to_html(tmp_path / "runs" / "report.html")
    saved = b"".join(path.read_bytes() for path in (tmp_path / "runs").rglob("*") if path.is_file())
    assert b"betas" in saved
    assert b"sesame" not in saved + json.dumps(environment).encode()


def test_a_profiles_config_is_in_the_report_and_in_compare(tmp_path, load):
    runs = []
    for name, config in {"a": load(CLEAN), "b": load(CLEAN.replace("0.0001", "0.0375"))}.items():
        with quiet(config=config, save=tmp_path / name) as run:
            for _ in range(3):
                nbtrain.step()
        runs.append(run)
    run.to_html(tmp_path / "report.html")
    assert "0.0375" in (tmp_path / "report.html").read_text(encoding="utf-8")
    for result in (nbtrain.compare(*runs), nbtrain.compare(tmp_path / "a", tmp_path / "b")):
        assert result.differences == {"config.optimizer.lr": [0.0001, 0.0375]}
        for shown in (repr(result), result._repr_html_()):
            assert "optimizer.lr" in shown
            assert "0.0375" in shown


def test_every_public_name_exists():
    assert all(callable(getattr(train, name)) for name in dir(train))
