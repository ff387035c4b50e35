"""Models that are saved as a folder, or as shards with a JSON index, as Hugging Face saves them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbtrain.train.checkpoint.formats import MissingFileError, WeightsError, read_file
from nbtrain.train.checkpoint.prefixes import sample_of

# In order of preference: a repository often has the same weights in both formats, and in other precisions.
_MODEL_FILES = (
    *("model.safetensors.index.json", "model.safetensors", "*.safetensors.index.json", "*.safetensors"),
    *("*.bin.index.json", "*_model.bin"),
)


def is_shard(path: Path) -> bool:
    return bool(re.search(r"-\d{5}-of-(?!00001)\d{5}\b", path.name))


def read_model(path: Path, *, trust: bool) -> Any:
    """The content of a file, of all the shards that an index lists, or of the one model in a folder."""
    path = _model_in(path) if path.is_dir() else path
    if not (path.is_file() and _is_json(path)):
        return read_file(path, trust=trust, skip_settings=True)
    shard_of = _read_index(path)
    names = list(dict.fromkeys(shard_of.values()))
    if missing := [name for name in names if not (path.parent / name).is_file()]:
        raise MissingFileError(
            f"{path} lists {sample_of(missing)}, which its folder lacks; download the rest"
        )
    shards = {name: read_file(path.parent / name, trust=trust, skip_settings=True) for name in names}
    for key, name in shard_of.items():
        if not isinstance(shards[name], Mapping) or key not in shards[name]:
            raise WeightsError(f"{path} says that {key} is in {name}, but it is not; download both again")
    return {key: shards[name][key] for key, name in shard_of.items()}


def _is_json(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*\{\s*[\"}][^\0]*\Z", file.read(256)))


def _model_in(folder: Path) -> Path:
    for pattern in _MODEL_FILES:
        # macOS leaves a hidden "._" twin of each file on other file systems.
        found = sorted(path for path in folder.glob(pattern) if path.name[0] != "." and not is_shard(path))
        if len(found) > 1:
            raise WeightsError(f"{folder} holds {sample_of(path.name for path in found)}; pass one of them")
        if found:
            return found[0]
    if any(map(is_shard, folder.iterdir())):
        raise WeightsError(f"{folder} holds shards but not their index; download its *.index.json too")
    raise WeightsError(f"{folder} is a folder; pass one file in it, such as latest_checkpoint(folder)")


def _read_index(path: Path) -> dict[str, str]:
    """For each key, the name of the file that holds it."""
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise WeightsError(f"{path} is not valid JSON ({error}); download it again") from None
    shard_of = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_of, dict):
        raise WeightsError(f'{path} has no "weight_map", so it is not an index of shards; pass its folder')
    for name in shard_of.values():
        if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
            raise WeightsError(f"{path} lists {name!r}, which is not a file in its folder; download it again")
    return shard_of
