"""Writes a step as a folder that transformers and vLLM open."""

import errno
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from casstore import AsyncStore, Store, TensorSpec
from casstore._core import (
    AsyncRunner,
    Memory,
    Repository,
    Snapshot,
    begin_stage,
    check_cancelled,
    numpy_dtype,
    replacing,
    showing_progress,
)
from casstore.errors import FormatError, NotFoundError, UnsupportedValueError
from casstore.interop import _model_files, _safetensors
from casstore.interop._folders import stored_base
from casstore.interop._model_config import FLOATS, set_dtype
from casstore.interop._model_files import Files, encode_json
from casstore.interop._models import StoredModel
from casstore.interop._shared import require_sync_store
from casstore.interop._step_names import resolve_name
from casstore.store import Key, Progress, blocking_of

_SHARD_BYTES = 5 * 10**9
_CAST_ELEMENTS = 1 << 18  # few enough to stay in the CPU's cache
_BASE_FOLDER = "base"
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


def export_model(
    store: Store,
    name: str,
    path: str | os.PathLike[str],
    *,
    key: Key | None = None,
    config: Any = None,
    dtype: Any = None,
    replace: bool = False,
    progress: Progress = False,
) -> str:
    """Write the model in a step as the folder `path`, for transformers and vLLM. Return its name.

    `name` may be `RUN/latest` or `RUN/best`. `key` says where the weights are, if the step has
    several state dicts. The config and the tokenizer come from the step, or from `config`: a
    folder, a file, a stored name, a dict, a model, config or tokenizer of transformers, or a list
    of those. `dtype`, such as `"bfloat16"`, casts the floating-point weights.

    The data is verified, and the folder appears whole or not at all. It must be absent or empty,
    unless `replace` is set.
    """
    require_sync_store(store)
    with showing_progress(progress):
        return write_model(store, name, Path(path), key, config, dtype, replace)


def write_model(
    store: Store,
    name: str,
    target: Path,
    key: Key | None,
    config: Any,
    dtype: Any,
    replace: bool,
    *,
    with_weights: bool = True,
) -> str:
    if not isinstance(replace, bool):
        raise TypeError(f"replace must be True or False, not {replace!r}")
    cast_to = None if dtype is None else _parse_dtype(dtype)
    _check_target(store, target, replace)
    name, given = resolve_name(store, name), _model_files.given(store, config)

    def write_folder(snapshot: Snapshot) -> None:
        model = _prepare(snapshot, key, given, cast_to)
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target, folder=True, replace=replace) as folder:
            if with_weights and model.config and (base := stored_base(model.config)):
                _write_base(store, base, folder / _BASE_FOLDER, cast_to)
                model.config["base_model_name_or_path"] = str(target.resolve() / _BASE_FOLDER)
            _write_files(model, folder)
            if with_weights:
                _write_weights(model, folder, cast_to)

    Repository.of(store).read(name, write_folder)
    return name


async def export_model_async(
    store: Store | AsyncStore,
    name: str,
    path: str | os.PathLike[str],
    *,
    key: Key | None = None,
    config: Any = None,
    dtype: Any = None,
    replace: bool = False,
    progress: Progress = False,
) -> str:
    """Export as `export_model` does. A cancelled call leaves the old folder or the new one."""
    export = partial(export_model, blocking_of(store), name, path, key=key, config=config)
    return await AsyncRunner().run(
        partial(export, dtype=dtype, replace=replace, progress=progress), wait_if_cancelled=True
    )


def _parse_dtype(dtype: Any) -> str:
    name = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.").lower()
    if (name := _DTYPE_ALIASES.get(name, name)) not in FLOATS:
        raise ValueError(f"dtype must be one of {', '.join(FLOATS)}, not {dtype!r}")
    return name


def _check_target(store: Store, path: Path, replace: bool) -> None:
    target = path.resolve()
    if not (target.is_dir() and any(target.iterdir())):
        return
    root = Path(store.location).resolve()
    is_in_store = target.is_relative_to(root) and not any(target.glob("*config.json"))
    if root.is_relative_to(target) or is_in_store:
        raise ValueError(f"{path} holds the store, or a part of it: export to another folder")
    if Path.cwd().is_relative_to(target):
        raise ValueError(f"{path} holds the working directory: export to another folder")
    if not replace:
        advice = "pass replace=True, or the command's --replace"
        raise FileExistsError(
            errno.EEXIST, f"The target is not an empty folder ({advice})", str(path)
        )


def _prepare(snapshot: Snapshot, key: Key | None, given: Files, dtype: str | None) -> StoredModel:
    model = StoredModel(snapshot, key, given)
    if model.config is None:
        raise FormatError(
            f"{model.name!r} has no {model.config_name}, which a model's folder needs: pass "
            "config=, or the command's --config, such as the folder that the training started from"
        )
    if dtype is not None and model.config.get("quantization_config"):
        raise UnsupportedValueError(
            f"{model.name!r} is quantized, and a cast would change its scales: leave out the dtype"
        )
    if dtype is not None and not model.is_adapter:
        set_dtype(model.config, dtype)
    return model


def _write_base(store: Store, name: str, folder: Path, dtype: str | None) -> None:
    def write(snapshot: Snapshot) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # the read may be repeated
        _write_files(model := _prepare(snapshot, None, {}, dtype), folder)
        _write_weights(model, folder, dtype)

    if not store.exists(name):
        raise NotFoundError(f"the adapter's base model, {name!r}, is not in {store.location}")
    Repository.of(store).read(name, write)


def _write_files(model: StoredModel, folder: Path) -> None:
    for name, content in model.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _write_weights(model: StoredModel, folder: Path, dtype: str | None) -> None:
    specs = {
        key: TensorSpec(dtype, tensor.spec.shape)
        if dtype is not None and tensor.spec.dtype in FLOATS
        else tensor.spec
        for key, tensor in sorted(model.weights.items())
    }
    shards = [specs] if model.is_adapter else _split(specs)  # PEFT reads no index
    begin_stage("exporting", sum(tensor.spec.nbytes for tensor in model.weights.values()))
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        with (folder / (name := f"{model.stem}{part}.safetensors")).open("xb") as file:
            for key in _safetensors.write_header(file, shard, {"format": "pt"}):
                file.writelines(piece.data for piece in _pieces(model, key, shard[key].dtype))
                weight_map[key] = name
    if not model.is_adapter:
        sizes = {"total_size": sum(spec.nbytes for spec in specs.values())}
        index = encode_json({"metadata": sizes, "weight_map": dict(sorted(weight_map.items()))})
        (folder / f"{model.stem}.safetensors.index.json").write_bytes(index)


def _split(specs: dict[str, TensorSpec]) -> list[dict[str, TensorSpec]]:
    shards: list[dict[str, TensorSpec]] = []
    room = 0
    for key, spec in specs.items():
        if not shards or spec.nbytes > room:
            shards.append({})
            room = _SHARD_BYTES
        shards[-1][key] = spec
        room -= spec.nbytes
    return shards


def _pieces(model: StoredModel, key: str, dtype: str) -> Iterator[Memory]:
    """Yield a weight's verified content as `dtype`, rounded to nearest as torch rounds it."""
    tensor = model.weights[key]
    for read in model.snapshot.stream(tensor):
        check_cancelled()
        if dtype == tensor.spec.dtype:
            yield read()
            continue
        values = read().view(numpy_dtype(tensor.spec.dtype))
        for start in range(0, values.size, _CAST_ELEMENTS):
            yield _cast(key, values[start : start + _CAST_ELEMENTS], dtype).view(np.uint8)


def _cast(key: str, values: Any, dtype: str) -> Any:
    with np.errstate(over="ignore", invalid="ignore"):
        # NumPy cannot cast between the two 16-bit types, and torch goes through float32 too.
        wide = values if dtype == "float64" else values.astype(np.float32, copy=False)
        cast = wide.astype(numpy_dtype(dtype), copy=False)
        infinite = np.isinf(cast)
        if infinite.any() and (lost := values[infinite & np.isfinite(values)]).size:
            raise UnsupportedValueError(
                f"cannot cast {key!r} to {dtype}: its value {float(lost[0]):g} would become "
                "infinite. Choose a dtype with a wider range, or none"
            )
    return cast
