"""The index of a sharded model, which says in which file each tensor is."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from casstore.errors import FormatError

T = TypeVar("T")

_INDEX = re.compile(r"\.index(\.[\w-]+)?\.json$", re.IGNORECASE)  # a variant is .index.fp16.json
_SHARD = re.compile(r"(.*[-_.])\d+([-_]of[-_](\d+)(?:\.[\w-]+)+)", re.IGNORECASE)


def is_index(name: str) -> bool:
    return _INDEX.search(name) is not None


def is_model_index(name: str) -> bool:
    """Like `is_index`, but false for the indexes of other things, such as `search.index.json`."""
    return is_index(name) and re.search(r"\.(safetensors|bin)\.", name.lower()) is not None


def shard_count(name: str) -> int:
    """Return the number of shards in a name such as `model-00001-of-00004.bin`, or else 1."""
    return int(match[3]) if (match := _SHARD.fullmatch(name)) else 1


def describe_missing_shards(names: Iterable[str]) -> str | None:
    """Describe a set of shards whose names show that it is incomplete."""
    matches = filter(None, map(_SHARD.fullmatch, names))
    sets = Counter((f"{match[1]}*{match[2]}", int(match[3])) for match in matches)
    for (pattern, count), found in sets.items():
        if found < count:
            return f"only {'one' if found == 1 else found} of {count} shards {pattern}"
    return None


def weight_map(index: Any, label: str) -> dict[str, str]:
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not (files and isinstance(files, dict) and all(type(f) is str for f in files.values())):
        raise FormatError(f"{label} is not a sharded index: it has no weight_map of file names")
    return files


def join(
    label: str,
    files: dict[str, str],
    shards: Mapping[str, Mapping[str, T]],
    is_same: Callable[[T, T], bool],
) -> dict[str, T]:
    """Return the tensors of all shards, also those that the index does not list."""
    for key, file in files.items():
        if key not in shards[file]:
            raise FormatError(f"{label} puts {key!r} in {file!r}, which does not have it")
    if (missing := describe_missing_shards(shards)) is not None:
        raise FormatError(f"{label} names {missing}")
    owners = dict(files)
    for file, shard in shards.items():
        for key, tensor in shard.items():
            owner = owners.setdefault(key, file)
            if owner != file and not is_same(tensor, shards[owner][key]):
                raise FormatError(
                    f"the shards of {label} disagree: {owner!r} and {file!r} have different "
                    f"values of {key!r}, so they may come from different saves"
                )
    return {key: shards[file][key] for key, file in owners.items()}
