import argparse
import collections
import datetime
import decimal
import json
import pathlib
import pickle
import sys
import uuid
import zipfile

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file, save_model
from torch import nn

from nbtrain import NbtrainError, distributed
from nbtrain.train import load_weights, read_weights, resume, save_checkpoint
from nbtrain.train.checkpoint import unpickling
from tests.jobs.support import spawn


def net(classes=2):
    return nn.ModuleDict(
        {"enc": nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), "head": nn.Linear(4, classes)}
    )


def same(a, b):
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def arrays(model):
    return {key: value.numpy() for key, value in model.state_dict().items()}


def write_npz(model, path):
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays(model))


def write_with_settings(model, path):
    settings = {
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs")),
        "config": OmegaConf.create({"a": [1, {"b": "${c}"}], "c": 0.5}),
        "best": np.float64(0.5),
        "history": np.arange(3),
    }
    torch.save({"model": model.state_dict(), **settings}, path)


def write_partly_compiled(model, path):
    parts = nn.ModuleDict({"enc": torch.compile(model["enc"]), "head": model["head"]})
    torch.save(parts.state_dict(), path)


WRITERS = {
    "torch": lambda model, path: torch.save(model.state_dict(), path),
    "legacy torch": lambda model, path: torch.save(
        model.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "with settings": write_with_settings,
    "compiled": lambda model, path: torch.save(torch.compile(model).state_dict(), path),
    "partly compiled": write_partly_compiled,
    "safetensors": lambda model, path: save_file(model.state_dict(), path),
    "npz": write_npz,
    **{
        f"pickle {protocol}": lambda model, path, protocol=protocol: path.write_bytes(
            pickle.dumps({"model": arrays(model), "__author__": "someone"}, protocol)
        )
        for protocol in (0, 2, 4, 5)
    },
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.bin"


@pytest.mark.parametrize("writer", WRITERS)
def test_every_format_loads_whatever_its_name(path, writer):
    source, target = net(), net()
    WRITERS[writer](source, path)
    report = load_weights(target, path)
    assert same(source, target)
    assert (report.missing_keys, report.unexpected_keys, report.step) == ([], [], None)
    assert all(type(value) is torch.Tensor for value in read_weights(path).values())


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.98])
def test_a_truncated_file_is_named_as_such(path, writer, kept):
    WRITERS[writer](net(), path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(NbtrainError, match="truncated or damaged"):
        read_weights(path)


def through_ddp(path):
    source = distributed.wrap_ddp(net())
    distributed.save_on_main(source.state_dict(), path)
    targets = [net(), distributed.wrap_ddp(net()), torch.compile(distributed.wrap_ddp(net()))]
    for target in targets:
        load_weights(target, path)
    return next(iter(read_weights(path))), [same(source, target) for target in targets]


def test_ddp_weights_load_with_and_without_wrappers(path):
    assert spawn(through_ddp, args=(path,)).results == [("module.enc.0.weight", [True] * 3)] * 2


@pytest.mark.frameworks
def test_a_lightning_checkpoint_gives_weights_epoch_and_step(path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.model = nn.Linear(3, 1)

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    config = OmegaConf.create({"lr": 0.1, "sizes": [3, 1]})
    silent = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    task, trainer = Task(config), lightning.Trainer(max_epochs=2, accelerator="cpu", **silent)
    trainer.fit(task, torch.utils.data.DataLoader(torch.ones(6, 3), batch_size=2))
    trainer.save_checkpoint(path)
    weights = read_weights(path)
    assert (weights.epoch, weights.step) == (2, 6)
    whole, inner = Task(config), nn.Linear(3, 1)
    load_weights(whole, path)
    with pytest.raises(NbtrainError, match="strip_prefix='model'"):
        load_weights(inner, path, strict=False)
    load_weights(inner, path, strip_prefix="model")
    assert same(task, whole)
    assert same(task, inner)


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return exec, (f"open({str(self.path)!r}, 'w').close()",)


def write_object_npz(content, path):
    with path.open("wb") as file:
        np.savez(file, w=np.ones(1), code=np.array([content["code"]], dtype=object))


@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
        lambda content, path: torch.save(content, path, pickle_protocol=4),
        lambda content, path: path.write_bytes(pickle.dumps(content)),
        write_object_npz,
    ],
)
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_code_in_a_file_runs_only_with_trust(path, tmp_path, write):
    proof = tmp_path / "ran"
    write({"w": np.ones(1), "code": TouchesAFile(proof)}, path)
    with pytest.raises(NbtrainError, match=r"could run code.*trust=True"):
        read_weights(path)
    assert not proof.exists()
    assert list(read_weights(path, trust=True)) == ["w"]
    assert proof.exists()


def test_a_whole_module_and_an_array_of_objects_need_trust(path):
    torch.save(nn.Linear(1, 1), path)
    with pytest.raises(NbtrainError, match=r"torch\.nn\.modules\.linear\.Linear"):
        read_weights(path)
    assert list(read_weights(path, trust=True)) == ["weight", "bias"]
    path.write_bytes(pickle.dumps({"w": np.array([None])}))
    with pytest.raises(NbtrainError, match="array of objects"):
        read_weights(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
            "version https://git-lfs.*Git LFS pointer",
        ),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "DOCTYPE html.*web page"),
        (b"", "empty"),
        (b"lr: 0.1\n", "unknown format"),
        (pickle.dumps([1]), "holds one list"),
        (pickle.dumps({"lr": 0.1}), "no tensors"),
    ],
)
def test_a_file_that_is_not_weights_says_what_it_is(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(NbtrainError, match=cause):
        read_weights(path)


def test_a_missing_file_a_folder_and_an_archive(path):
    with pytest.raises(FileNotFoundError, match=r"weights\.bin"):
        read_weights(path)
    with pytest.raises(NbtrainError, match="is a folder"):
        read_weights(path.parent)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.pt", "")
    with pytest.raises(NbtrainError, match="unpack it first"):
        read_weights(path)


def test_no_path_and_a_module_with_no_storage(path):
    with pytest.raises(NbtrainError, match="latest_checkpoint"):
        read_weights(None)
    WRITERS["torch"](net(), path)
    with pytest.raises(NbtrainError, match="to_empty"):
        load_weights(net().to("meta"), path)


def test_a_missing_extra_says_how_to_install_it(path, monkeypatch):
    WRITERS["safetensors"](net(), path)
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(NbtrainError, match="pip install safetensors"):
        read_weights(path)


def test_arrays_of_any_layout_keep_their_values(path):
    values = np.arange(6.0).reshape(2, 3)
    for protocol in (2, 5):
        content = {"big": values.astype(">f4"), "fortran": np.asfortranarray(values), "none": np.ones(0)}
        path.write_bytes(pickle.dumps(content, protocol))
        assert [one.tolist() for one in read_weights(path).values()] == [values.tolist()] * 2 + [[]]


KEYS = ["module.enc.submodule.w", "module.encoder.w", "module.head.module.w"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"enc.submodule.w": 0, "encoder.w": 1, "head.module.w": 2}),
        ({"only": "enc"}, {"enc.submodule.w": 0}),
        ({"only": ["module.enc.", "head"]}, {"enc.submodule.w": 0, "head.module.w": 2}),
        ({"ignore": "enc"}, {"encoder.w": 1, "head.module.w": 2}),
        ({"ignore": "head", "rename": {"enc": "a", "encoder": "enc"}}, {"a.submodule.w": 0, "enc.w": 1}),
        ({"only": "encoder", "copy": {"encoder": "teacher"}}, {"encoder.w": 1, "teacher.w": 1}),
    ],
)
def test_prefixes_match_whole_components_at_the_start(path, options, expected):
    torch.save({key: torch.tensor(index) for index, key in enumerate(KEYS)}, path)
    assert read_weights(path, strip_prefix="module", **options) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"only": "en"},
        {"ignore": ["0"]},
        {"rename": {"x": "y"}},
        {"copy": {"x": "y"}},
        {"strip_prefix": "module"},
    ],
)
def test_a_prefix_that_matches_nothing_is_an_error(path, options):
    WRITERS["torch"](net(), path)
    with pytest.raises(NbtrainError, match=f"in {next(iter(options))}= matches no key.*enc, head"):
        read_weights(path, **options)


def test_a_rename_may_not_overwrite(path):
    torch.save({"a.w": torch.ones(1), "b.w": torch.ones(1)}, path)
    with pytest.raises(NbtrainError, match=r"both become 'b\.w'"):
        read_weights(path, rename={"a": "b"})


def test_an_entry_is_chosen_and_the_result_saves_as_plain_data(path):
    torch.save({"model": {"w": torch.tensor(1)}, "ema": {"w": torch.tensor(2)}, "epoch": 3}, path)
    assert read_weights(path) == {"w": 1}
    torch.save(read_weights(path, entry="ema"), path)
    assert torch.load(path, weights_only=True) == {"w": 2}


def test_a_misfit_is_reported_and_a_strict_one_changes_nothing(path):
    source, target = net(), net()
    state = source.state_dict()
    state["extra"] = state.pop("head.bias")
    torch.save(state, path)
    with pytest.raises(NbtrainError, match=r"1 missing key \(head.bias\) and 1 unexpected key \(extra\)"):
        load_weights(target, path)
    assert not same(source["enc"], target["enc"])
    report = load_weights(target, path, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["head.bias"], ["extra"])
    assert same(source["enc"], target["enc"])


def test_a_new_head_is_left_out_with_ignore(path):
    source, target = net(2), net(5)
    WRITERS["torch"](source, path)
    with pytest.raises(NbtrainError, match=r"head.weight is \[2, 4\] there and \[5, 4\] here.*ignore="):
        load_weights(target, path, strict=False)
    assert load_weights(target, path, ignore="head").missing_keys == ["head.weight", "head.bias"]
    assert same(source["enc"], target["enc"])


def test_a_tied_weight_saved_once_is_not_missing_and_a_real_child_may_be_called_module(path):
    def tied():
        model = nn.ModuleDict({"module": nn.Embedding(5, 2), "head": nn.Linear(2, 5)})
        model["head"].weight = model["module"].weight
        return model

    source, target = tied(), tied()
    for write in (lambda model, path: save_model(model, str(path)), WRITERS["torch"]):
        write(source, path)
        assert load_weights(target, path).missing_keys == []
        assert same(source, target)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("argparse\nNamespace", argparse.Namespace),
        ("pathlib\nPosixPath", pathlib.Path),
        ("torch.torch_version\nTorchVersion", type(torch.__version__)),
        ("numpy\ndtype", unpickling.DATA["numpy.dtype"]),
        ("numpy.core.numeric\n_frombuffer", unpickling.DATA["numpy.core.numeric._frombuffer"]),
    ],
)
def test_a_pickle_cannot_change_the_classes_and_functions_that_it_may_name(path, name, target):
    # The name, and then the instruction to set its attribute "marker".
    path.write_bytes(b"\x80\x02c%s\nN}Vmarker\nK\x01s\x86b." % name.encode())
    with pytest.raises(NbtrainError):
        read_weights(path)
    assert not hasattr(target, "marker")


PLAIN_VALUES = {
    "version": torch.__version__,
    "when": datetime.datetime(2024, 5, 6, 7, 8, tzinfo=datetime.timezone.utc),
    "others": [datetime.date(2024, 5, 6), datetime.time(7), datetime.timedelta(3), decimal.Decimal("0.1")],
    "builtins": [range(3), slice(1, None), frozenset([1]), {2}, 1j],
}


@pytest.mark.parametrize("protocol", [None, 2, 5])
def test_plain_values_beside_the_weights_need_no_trust(path, protocol):
    content = {
        "w": np.ones(2),
        "recent": collections.deque([1.0, 2.0], 5),
        "id": uuid.UUID(int=1),
        **PLAIN_VALUES,
    }
    if protocol is None:
        torch.save(content, path)
    else:
        path.write_bytes(pickle.dumps(content, protocol))
    assert read_weights(path)["w"].tolist() == [1, 1]


def test_plain_values_come_back_from_a_checkpoint_as_they_were(tmp_path):
    save_checkpoint(tmp_path, 1, extra=PLAIN_VALUES)
    extra = resume(tmp_path).extra
    assert extra == PLAIN_VALUES
    assert extra["version"] > "2.5.99"


def write_shards(model, folder, name="model.safetensors", save=save_file):
    stem, suffix = name.split(".")
    shard_of = {
        key: f"{stem}-0000{1 + key.startswith('head')}-of-00002.{suffix}" for key in model.state_dict()
    }
    for shard in set(shard_of.values()):
        save(
            {key: value for key, value in model.state_dict().items() if shard_of[key] == shard},
            folder / shard,
        )
    index = folder / f"{name}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": shard_of}), encoding="utf-8-sig")
    return index


@pytest.mark.parametrize("kind", [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards_load_from_their_folder_or_their_index(tmp_path, kind):
    source = net()
    index = write_shards(source, tmp_path, *kind)
    torch.save({"lr": 0.1}, tmp_path / "training_args.bin")
    for given in (tmp_path, index):
        target = net()
        load_weights(target, given)
        assert same(source, target)


def test_a_folder_with_one_model_loads_and_one_with_two_asks_which(tmp_path):
    save_file({"w": torch.tensor(1)}, tmp_path / "adapter_model.safetensors")
    assert read_weights(tmp_path) == {"w": 1}
    save_file({"w": torch.tensor(2)}, tmp_path / "ema.safetensors")
    with pytest.raises(NbtrainError, match=r"adapter_model\.safetensors, ema\.safetensors; pass one"):
        read_weights(tmp_path)


def test_shards_that_are_not_all_there_are_named(tmp_path):
    index = write_shards(net(), tmp_path)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    with pytest.raises(NbtrainError, match="one shard; its folder"):
        load_weights(net(), first)
    second.write_bytes(first.read_bytes())
    with pytest.raises(NbtrainError, match=r"says that head\.weight is in model-00002"):
        read_weights(tmp_path)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=r"lists model-00002-of-00002\.safetensors, which"):
        read_weights(tmp_path)
    for content, words in [
        ('{"weight_map": {"w": "../w.safetensors"}}', "not a file in its folder"),
        ('{"hidden_size": 4}', "not an index"),
        ('{"weight_map', "not valid JSON"),
    ]:
        index.write_text(content)
        with pytest.raises(NbtrainError, match=words):
            read_weights(index)
    index.unlink()
    with pytest.raises(NbtrainError, match="not their index"):
        read_weights(tmp_path)


def test_weights_under_a_json_name_still_load(tmp_path):
    save_file({"w": torch.tensor(1)}, tmp_path / "weights.json")
    assert read_weights(tmp_path / "weights.json") == {"w": 1}


@pytest.mark.slow
@pytest.mark.frameworks
def test_a_model_that_transformers_sharded_loads(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    source, target = transformers.GPT2LMHeadModel(config), transformers.GPT2LMHeadModel(config)
    source.save_pretrained(tmp_path, max_shard_size="10KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert load_weights(target, tmp_path).missing_keys == []
    assert same(source, target)


def test_settings_beside_pickled_arrays_are_passed_over(path):
    path.write_bytes(pickle.dumps({"w": np.ones(2), "args": argparse.Namespace(out=path), "out": path}))
    assert list(read_weights(path)) == ["w"]


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_the_older_weight_norm_loads_as_it_does_in_torch(path):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 3)))
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)))
    torch.save(old.state_dict(), path)
    load_weights(new, path)
    assert torch.equal(new(torch.ones(2)), old(torch.ones(2)))
