"""Collects the files that go with a model's weights, such as its config and tokenizer."""

import copy
import io
import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from casstore import Store
from casstore._core import (
    HEADER,
    Branch,
    Node,
    Repository,
    Snapshot,
    check_name,
    is_bytes,
    parse_json,
    rebuild,
)
from casstore._core import Path as KeyPath
from casstore.errors import FormatError, LimitError, NotFoundError
from casstore.interop._folders import file_writer
from casstore.interop._foreign import describe_pointer
from casstore.interop._shared import is_plain, read_bytes

Files = dict[str, Callable[[], bytes]]
"""A function that reads each file, by relative path."""

CONFIG = "config.json"
_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|normalizer|tekken)\.json"
    r"|[\w.-]*vocab[\w.-]*\.(json|txt)|(merges|dict)\.txt|bpe\.codes|[\w.-]+\.(model|spm|tiktoken)"
    r"|chat_template\.(json|jinja)|additional_chat_templates/[^/]+\.jinja"
)
_SETTINGS = re.compile(
    r"((adapter|generation|\w*processor|quantize|quantization|hf_quant|sentence_bert)_)?config\.json"
    r"|(modules|config_sentence_transformers)\.json|\d+_\w+/config\.json"
    r"|(configuration|modeling|modular|tokenization|\w*processing|feature_extraction)_\w+\.py"
    r"|(LICENSE|NOTICE)(\.\w+)?"
)
_CODE = re.compile(r"\w+\.py")
_MODULE_WEIGHTS = re.compile(r"\d+_\w+/(model\.safetensors|pytorch_model\.bin)")
"""sentence-transformers keeps its last layers in folders of their own."""
_CONFIG_KEYS = ("config", "model_config", "hf_config")
_MAX_FILE_BYTES = 256 << 20
_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module")


def _select(files: Files, *more: re.Pattern[str]) -> Files:
    """Keep the files that a model needs. A folder may also hold optimizer state, data or notes."""
    patterns = [_TOKENIZER, _SETTINGS, *more]
    if any(b"auto_map" in files[name]() for name in {CONFIG, "tokenizer_config.json"} & {*files}):
        patterns.append(_CODE)
    return {name: read for name, read in files.items() if any(p.fullmatch(name) for p in patterns)}


def merge(files: Files, newer: Files) -> Files:
    """Return both sets of files. A newer tokenizer replaces all the files of the older one."""
    if "tokenizer_config.json" in newer:
        files = {name: read for name, read in files.items() if not _TOKENIZER.fullmatch(name)}
    return files | newer


def parse_config(name: str, files: Files) -> dict[str, Any]:
    if (pointer := describe_pointer(content := files[name]())) is not None:
        raise FormatError(f"the model's {name} is {pointer}")
    if not isinstance(config := parse_json(content, f"the model's {name}"), dict):
        raise FormatError(f"the model's {name} is not a JSON object")
    return config


def encode_json(value: Any) -> bytes:
    def dtype_name(item: Any) -> str:
        if type(item).__name__ != "dtype":
            raise TypeError(f"a config cannot hold a {type(item).__name__}: it must be JSON")
        return str(item).removeprefix("torch.")

    return json.dumps(value, indent=2, default=dtype_name).encode() + b"\n"


# From a stored value


def in_value(snapshot: Snapshot, path: KeyPath) -> Files:
    """Return the files in the dict at `path` and in those around it. The nearest come first."""
    files: Files = {}
    for depth in range(len(path) + 1):
        if isinstance(folder := snapshot.node(path[:depth]), Branch):
            found = _select(_stored_files(snapshot, path[:depth]), _MODULE_WEIGHTS)
            for key in _CONFIG_KEYS:
                if (config := _as_config(snapshot, folder.children.get(key))) is not None:
                    found.setdefault(CONFIG, partial(encode_json, config))
            files = merge(files, found)
    return files


def _as_config(snapshot: Snapshot, node: Node) -> dict[str, Any] | None:
    """Return a config of transformers, and None for anything else, such as training options."""
    value: Any = None
    if is_bytes(node) or isinstance(node, str):
        try:
            value = json.loads(node if isinstance(node, str) else read_bytes(snapshot, node))
        except ValueError:
            return None
    elif isinstance(node, Branch) and "model_type" in node.children and is_plain(node):
        value = rebuild(node)
    return value if isinstance(value, dict) and "model_type" in value else None


def _stored_files(snapshot: Snapshot, path: KeyPath, *, nested: bool = True) -> Files:
    def read(key: str) -> bytes:
        node = snapshot.node((*path, key))
        if (write := file_writer(snapshot, (*path, key))) is None:
            return node.encode() if isinstance(node, str) else encode_json(rebuild(node))
        write(content := io.BytesIO())
        return content.getvalue()

    folder, files = snapshot.node(path), Files()
    assert isinstance(folder, Branch)
    for key, node in folder.children.items():
        if not isinstance(key, str) or "/" in key:
            continue
        is_json = key.endswith(".json") and isinstance(node, Branch) and is_plain(node)
        if is_bytes(node) or isinstance(node, str) or is_json or key + HEADER in folder.children:
            files[key] = partial(read, key)
        elif nested and isinstance(node, Branch):
            inner = _stored_files(snapshot, (*path, key), nested=False)
            files |= {f"{key}/{name}": each for name, each in inner.items()}
    return files


# From `config=`


def given(store: Store, config: Any) -> Files:
    """Read the files that `config=` stands for."""
    if isinstance(config, list | tuple):
        files: Files = {}
        for each in config:
            files = merge(files, given(store, each))
        return files
    if config is None:
        return {}
    if isinstance(config, str | os.PathLike):
        return _at_path(store, os.fspath(config))
    if isinstance(config, Mapping):
        return {CONFIG: partial(bytes, encode_json(dict(config)))}
    with TemporaryDirectory(prefix="casstore-") as folder:
        for each in _savable(config):
            each.save_pretrained(folder)
        return _in_folder(Path(folder))


def _savable(config: Any) -> list[Any]:
    """Return the objects to save. For a model, those are its configs, without its weights."""
    if not hasattr(config, "named_children"):
        if not hasattr(config, "save_pretrained"):
            raise TypeError(
                "config= takes a path, a stored name, a dict, a model, config or tokenizer of "
                f"transformers, or a list of those, and not a {type(config).__name__}"
            )
        return [config]
    while inner := next((m for k, m in config.named_children() if k in _WRAPPED), None):
        config = inner
    if not hasattr(getattr(config, "config", None), "save_pretrained"):
        raise TypeError(f"config= got a {type(config).__name__}, which is no transformers model")
    settings = copy.deepcopy(config.config)
    settings.architectures = [type(config).__name__.removeprefix("FSDP")]
    return [settings, *filter(None, [getattr(config, "generation_config", None)])]


def _at_path(store: Store, text: str) -> Files:
    if (path := Path(text).expanduser()).is_file():
        name = path.name if _select({path.name: bytes}) else CONFIG
        files: Files = {name: partial(bytes, _read_file(path))}
    elif text and path.is_dir():
        files = _in_folder(path)
    else:
        try:
            files = Repository.of(store).read(check_name(text), _read_stored)
        except (NotFoundError, ValueError):
            raise NotFoundError(
                f"the config {text!r} is neither a path nor a name in {store.location}. For a "
                "model on the Hub, pass the folder that huggingface_hub.snapshot_download returns"
            ) from None
    if not files:
        raise FormatError(f"the config {text!r} has no config.json and no tokenizer")
    return files


def _read_stored(snapshot: Snapshot) -> Files:
    files = _select(in_value(snapshot, ()))
    return {name: partial(bytes, read()) for name, read in files.items()}


def _in_folder(folder: Path) -> Files:
    paths = [*folder.glob("*"), *folder.glob("[0-9]*_*/*"), *folder.glob("*_chat_templates/*")]
    files: Files = {
        path.relative_to(folder).as_posix(): partial(_read_file, path)
        for path in sorted(paths)
        if path.is_file() or not path.exists()  # a dangling link raises if its file is needed
    }
    return {name: partial(bytes, read()) for name, read in _select(files).items()}


def _read_file(path: Path) -> bytes:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise LimitError(f"{path} is too large for a config or a tokenizer")
    return path.read_bytes()
