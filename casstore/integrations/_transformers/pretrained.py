"""Runs a class's `from_pretrained` on a stored folder."""

import json
import os
import shutil
import tempfile
import weakref
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from casstore import Store
from casstore.integrations._hooks import names_in
from casstore.integrations._rebinding import Proxy, is_from
from casstore.integrations._transformers.loading import VirtualFolder, reading
from casstore.integrations._transformers.retention import is_for_resuming

_LABEL_PREFIX = "casstore:"
_AUTO, _MODELS = "transformers.models.auto.auto_factory", "transformers.modeling_utils"
_NEED_FILES = ("gguf_file", "use_kernels", "kernel_config")


def load(cls: Any, store: Store, name: str, options: dict[str, Any]) -> Any:
    options.pop("disable_mmap", None)  # it would read the placeholders, and no file is mapped
    root = Path(tempfile.mkdtemp(prefix="casstore-"))
    with ExitStack() as removal:
        removal.callback(shutil.rmtree, root, ignore_errors=True)
        folders = _Folders(store, root)
        path = folders.open(name)
        if any(map(options.get, _NEED_FILES)) or folders.has_quantized_model():
            folders.write_files()
        result = folders.loader(cls).from_pretrained(path, **options)
        loaded = result[0] if isinstance(result, tuple) else result
        if isinstance(loaded, torch.nn.Module):
            _finish_model(loaded, folders.labels)
        elif not isinstance(loaded, dict):  # keep the folder: a tokenizer copies from it when saved
            weakref.finalize(loaded, _remove, root, os.getpid())
            removal.pop_all()
    return result


class _Folders:
    """The folder of a model or an adapter, and that of the adapter's stored base."""

    def __init__(self, store: Store, root: Path) -> None:
        self._store, self._root = store, root
        self._folders: list[VirtualFolder] = []
        self.labels: dict[str, str] = {}
        """Maps the path of each folder to "casstore:<name>"."""

    def open(self, name: str) -> str:
        virtual = VirtualFolder(self._store, name, self._root / f"folder{len(self.labels)}")
        virtual.write_files(lambda file: Path(file).name.startswith("adapter_model."))
        self._folders.append(virtual)
        self.labels[str(virtual.path)] = _LABEL_PREFIX + name
        for path in virtual.path.rglob("adapter_config.json"):
            config = json.loads(path.read_bytes())
            base = config.get("base_model_name_or_path") or ""
            if base.startswith(_LABEL_PREFIX) and base not in self.labels.values():
                self.open(base.removeprefix(_LABEL_PREFIX))
            for folder in (folder for folder, label in self.labels.items() if label == base):
                path.write_text(json.dumps(config | {"base_model_name_or_path": folder}))
        return str(virtual.path)

    def has_quantized_model(self) -> bool:
        configs = self._root.rglob("config.json")
        return any(b'"quantization_config"' in path.read_bytes() for path in configs)

    def write_files(self) -> None:
        for folder in self._folders:
            folder.write_files(lambda file: not is_for_resuming(file))

    def loader(self, cls: Any) -> Any:
        """Return a stand-in for `cls` that reads from the store, or write the files for `cls`."""
        method = cls.from_pretrained
        if is_from(method, _AUTO) and "_get_model_class" in names_in(method):
            scope = method.__func__.__globals__
            choosers = {
                name: partial(self._choose, scope[name])
                for name in ("_get_model_class", "add_generation_mixin_to_remote_model")
            }
            return Proxy(cls, from_pretrained=reading(self._folders, **choosers).copy(method))
        if is_from(method, _MODELS) and is_from(cls._load_pretrained_model, _MODELS):
            copy = reading(self._folders, accelerate_disk_offload=_refuse_offloading).copy
            inner = Proxy(cls, _load_pretrained_model=copy(cls._load_pretrained_model))
            return Proxy(cls, from_pretrained=partial(copy(method.__func__), inner))
        if is_from(method, "transformers") and not issubclass(cls, torch.nn.Module):
            return cls  # a tokenizer, processor or config
        self.write_files()
        return cls

    def _choose(self, choose: Any, /, *arguments: Any) -> Any:
        return self.loader(choose(*arguments))


def _refuse_offloading(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("offloading to disk needs real files: export the model's folder first")


def _finish_model(model: Any, labels: dict[str, str]) -> None:
    """Replace the temporary paths that a model has recorded with their stored names."""
    if "disk" in (getattr(model, "hf_device_map", None) or {}).values():
        _refuse_offloading()
    configs = [vars(module).get("config") for module in model.modules()]
    for owner in (*model.modules(), *configs, *getattr(model, "peft_config", {}).values()):
        for key in ("name_or_path", "_name_or_path", "base_model_name_or_path"):
            if (path := getattr(owner, "__dict__", {}).get(key)) in labels:
                setattr(owner, key, labels[path])


def _remove(root: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not in a forked worker of a data loader
        shutil.rmtree(root, ignore_errors=True)
