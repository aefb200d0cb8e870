"""Finds the weights file in a model's folder."""

import pickle
import re
from pathlib import Path

from casstore._core import parse_json
from casstore.errors import FormatError
from casstore.interop import _indexes

DCP_METADATA = ".metadata"
PICKLE = re.compile(r"\.(bin|pt|pth|ckpt)$")

# In the order in which transformers looks for them, and then diffusers.
STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    DCP_METADATA,
)
_PREFERRED_KINDS = (
    re.compile(r"\.safetensors(\.[\w-]+)?\.index(\.[\w-]+)?\.json$"),
    re.compile(r"\.safetensors$"),
    re.compile(r"\.index(\.[\w-]+)?\.json$"),
)
# These count as models, so that an adapter next to such a file is not imported in its place.
_UNSUPPORTED = re.compile(r"\.(gguf|h5|keras|msgpack|onnx|tflite)$")
_ADAPTER = re.compile(r"(^|[^a-z])(adapters?|lora)([^a-z]|$)")
_MODEL = re.compile(r"model|weights|consolidated|\.safetensors$|\.json$")
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states|training_args)")
_RANK = re.compile(r"(consolidated\.|mp_rank_|shard-(?=\d+-model)|.*[-_]rank[-_]?)\d+(.*)")


def find_weights(folder: Path, *, has_mlfs: bool) -> Path | None:
    """Return the file that holds or indexes the model's weights, or None if there is none."""
    config = folder / "config.json"
    if config.is_file() and (named := named_by_config(config.read_bytes(), str(config))):
        return resolve_member(config, named, "weights file")
    names = sorted(
        path.name
        for path in folder.iterdir()
        if not path.is_dir() and (path.name.lower() != DCP_METADATA or _is_pickle(path))
    )
    chosen = choose(str(folder), names, has_mlfs=has_mlfs)
    return None if chosen is None else folder / chosen


def choose(label: str, names: list[str], *, has_mlfs: bool) -> str | None:
    """Return the one of a folder's files that holds or indexes the weights."""
    for standard in STANDARD_NAMES:
        if matches := [name for name in names if name.lower() == standard]:
            return standard if standard in matches else _require_single(label, matches)
    if any(name.lower().endswith(".distcp") for name in names):
        raise FormatError(
            f"{label} is a distributed checkpoint without a valid {DCP_METADATA}: "
            "its save did not finish, or was made with use_collectives=False"
        )
    kinds = list(_PREFERRED_KINDS)
    if not has_mlfs:  # in an MLFS folder, a suffix such as .bin belongs to a raw tensor
        kinds += [PICKLE, _UNSUPPORTED]
    models = _best_candidates(names, kinds, adapters=False)
    adapters = _best_candidates(names, kinds, adapters=True)
    if models and _UNSUPPORTED.search(models[0].lower()):
        return models[0]  # reading it names its format
    if models and adapters and not _MODEL.search(models[0].lower()):
        models += adapters  # a pickle beside an adapter may be its model, or anything else
    return _require_single(label, models or adapters) if models or adapters else None


def _is_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def _best_candidates(names: list[str], kinds: list[re.Pattern[str]], adapters: bool) -> list[str]:
    """Return the model files, or the adapter files, of the first kind of suffix that has any."""
    for kind in kinds:
        if matches := [name for name in names if _is_candidate(name.lower(), kind, adapters)]:
            return matches
    return []


def _is_candidate(name: str, kind: re.Pattern[str], wants_adapter: bool) -> bool:
    if name.startswith(".") or not kind.search(name):
        return False
    is_state = kind is PICKLE and _TRAINING_STATE.match(name)
    return not is_state and bool(_ADAPTER.search(name)) == wants_adapter


def _require_single(label: str, matches: list[str]) -> str:
    if (missing := _indexes.describe_missing_shards(matches)) is not None:
        raise FormatError(f"{label} has {missing}, and no index")
    if any(_indexes.shard_count(name) > 1 for name in matches):
        raise FormatError(
            f"{label} has shards, but lacks an index: copy the model's *.index.json there too"
        )
    refuse_rank_file(label, matches[0], matches)
    if len(matches) > 1:
        raise FormatError(f"{label} has several models: name one of {', '.join(matches[:3])}")
    return matches[0]


def refuse_rank_file(label: str, name: str, names: list[str]) -> None:
    """Raise if `name` is one of the files that the ranks of a parallel job wrote."""
    if (own := _RANK.fullmatch(name)) is None:
        return
    matches = filter(None, map(_RANK.fullmatch, names))
    if (ranks := sum(match.groups() == own.groups() for match in matches)) > 1:
        raise FormatError(
            f"{label} has the files of {ranks} ranks, and {name} is only a part of the model: "
            "import_folder, or the command's --folder, keeps them all"
        )


def named_by_config(config: bytes, label: str) -> str | None:
    if (key := "transformers_weights").encode() not in config.replace(b"\0", b""):  # or UTF-16
        return None
    settings = parse_json(config, label)  # ignoring an error could pick the wrong model
    name = settings.get(key) if isinstance(settings, dict) else None
    return name if isinstance(name, str) else None


def resolve_member(owner: Path, name: str, role: str) -> Path:
    """Resolve a file name found in `owner`. The file must exist in or below `owner`'s folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise FormatError(f"{owner} names {name!r}, which is outside its folder")
    if "\0" in name or not (owner.parent / name).is_file():
        raise FormatError(f"{owner} names the {role} {name!r}, which is missing")
    return owner.parent / name
