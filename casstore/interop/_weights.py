"""Finds the weights file in a model's folder."""

import pickle
import re
from pathlib import Path

from casstore._core import parse_json
from casstore.errors import FormatError

DCP_METADATA = ".metadata"

# In the order in which transformers looks for them, and then diffusers.
_STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    DCP_METADATA,
)
_PREFERRED_SUFFIXES = (".safetensors.index.json",), (".safetensors",), (".index.json",)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
# These count as models, so that an adapter next to such a file is not imported in its place.
_UNSUPPORTED_SUFFIXES = (".gguf", ".h5", ".msgpack", ".onnx")
_ADAPTER = re.compile(r"(^|[^a-z])(adapters?|lora)([^a-z]|$)")
_MODEL = re.compile(r"model|weights|consolidated|\.safetensors$|\.json$")
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states|training_args)")
_SHARD = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\.[a-z]+$")


def find_weights(folder: Path, *, has_mlfs: bool) -> Path | None:
    """Return the file that holds or indexes the model's weights, or None if there is none."""
    paths = sorted(path for path in folder.iterdir() if not path.is_dir())
    if (named := _named_by_config(folder)) is not None:
        return named
    for name in _STANDARD_NAMES:
        matches = [path for path in paths if path.name.lower() == name]
        if matches and (name != DCP_METADATA or _is_pickle(matches[0])):
            return folder / name if folder / name in matches else _require_single(folder, matches)
    if any(path.suffix.lower() == ".distcp" for path in paths):
        raise FormatError(
            f"{folder} is a distributed checkpoint without a valid {DCP_METADATA}: "
            "its save did not finish, or was made with use_collectives=False"
        )
    kinds: list[tuple[str, ...]] = list(_PREFERRED_SUFFIXES)
    if not has_mlfs:  # in an MLFS folder, a suffix such as .bin belongs to a raw tensor
        kinds += [_PICKLE_SUFFIXES, _UNSUPPORTED_SUFFIXES]
    models = _best_candidates(paths, kinds, adapters=False)
    adapters = _best_candidates(paths, kinds, adapters=True)
    if models and adapters and not _MODEL.search(models[0].name.lower()):
        models += adapters  # a pickle beside an adapter may be its model, or anything else
    return _require_single(folder, models or adapters) if models or adapters else None


def _is_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def _best_candidates(paths: list[Path], kinds: list[tuple[str, ...]], adapters: bool) -> list[Path]:
    """Return the model files, or the adapter files, of the first kind of suffix that has any."""
    for suffixes in kinds:
        if matches := [path for path in paths if _is_candidate(path.name, suffixes, adapters)]:
            return matches
    return []


def _is_candidate(name: str, suffixes: tuple[str, ...], wants_adapter: bool) -> bool:
    name = name.lower()
    if name.startswith(".") or not name.endswith(suffixes):
        return False
    is_state = suffixes is _PICKLE_SUFFIXES and _TRAINING_STATE.match(name)
    return not is_state and bool(_ADAPTER.search(name)) == wants_adapter


def _require_single(folder: Path, matches: list[Path]) -> Path:
    if len(matches) > 1:
        listed = ", ".join(path.name for path in matches[:3])
        raise FormatError(f"{folder} has several models or lacks an index: name one of {listed}")
    if shard := _SHARD.search(matches[0].name.lower()):
        raise FormatError(f"{folder} has one of {shard[1]} shards, and no index")
    return matches[0]


def _named_by_config(folder: Path) -> Path | None:
    config, key = folder / "config.json", "transformers_weights"
    try:
        settings = parse_json(config.read_bytes(), str(config)) if config.is_file() else None
    except FormatError:
        if key.encode() in config.read_bytes():  # falling back could pick the wrong model
            raise
        return None
    name = settings.get(key) if isinstance(settings, dict) else None
    return resolve_member(config, name, "weights file") if isinstance(name, str) else None


def resolve_member(owner: Path, name: str, role: str) -> Path:
    """Resolve a file name found in `owner`. The file must exist in or below `owner`'s folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise FormatError(f"{owner} names {name!r}, which is outside its folder")
    if "\0" in name or not (owner.parent / name).is_file():
        raise FormatError(f"{owner} names the {role} {name!r}, which is missing")
    return owner.parent / name
