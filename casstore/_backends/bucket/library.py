"""Imports the packages of the `s3` extra, in a way that also works in a forked process.

obstore's threads do not survive a fork, and it cannot start new ones, so every request in a forked
child, such as a data loader's worker, would hang. A child therefore loads a second copy of
obstore's compiled module, which starts its own threads.
"""

import importlib.machinery
import importlib.util
import shutil
import sys
import threading
from types import ModuleType
from typing import Any

from casstore._runtime.files import anonymous_file, descriptor_path
from casstore._runtime.process import PerProcess, is_forked

_MODULE = "obstore._obstore"

_loading = PerProcess(threading.Lock)
_loaded = PerProcess(list[ModuleType])


def obstore() -> Any:
    if not (loaded := _loaded()):
        with _loading():
            if not loaded:
                loaded.append(_load())
    return loaded[0]


def _load() -> ModuleType:
    if is_forked() and (inherited := sys.modules.get(_MODULE)) is not None:
        return _second_copy(inherited)
    try:
        return importlib.import_module(_MODULE)
    except ImportError as error:
        raise ImportError(
            "a store on a bucket needs obstore: install casstore with its extra [s3]",
            name="obstore",
        ) from error


def _second_copy(inherited: ModuleType) -> ModuleType:
    registered = {name: item for name, item in sys.modules.copy().items() if "obstore." in name}
    try:
        # Never close this descriptor. The dynamic linker identifies a library by its path, and this
        # path contains the descriptor's number.
        fd = anonymous_file()
        with open(str(inherited.__file__), "rb") as code, open(fd, "wb", closefd=False) as copy:
            shutil.copyfileobj(code, copy)
        path = descriptor_path(fd)
        loader = importlib.machinery.ExtensionFileLoader(f"forked{fd}.{_MODULE}", path)
        module = importlib.util.module_from_spec(
            importlib.machinery.ModuleSpec(loader.name, loader, origin=path)
        )
        loader.exec_module(module)
    except (AttributeError, ImportError, OSError) as error:
        raise RuntimeError(
            f"a forked process cannot reach a bucket here ({error}): start it with 'spawn'"
        ) from error
    finally:
        sys.modules.update(registered)  # loading the copy replaced these submodules
    return module
