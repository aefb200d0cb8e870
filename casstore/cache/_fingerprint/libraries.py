"""Tells installed libraries from the user's code, by the location of each module's file.

A fingerprint includes only the name and version of a library, but all of the user's code.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from blake3 import blake3

import casstore

Library = tuple[str, str]
"""A name and a version."""

_PYTHON: Library = "python", "{}.{}".format(*sys.version_info)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_EMPTY_INSTANCE_BYTES = type("Empty", (), {}).__basicsize__
_SITE_FOLDERS = {"site-packages", "dist-packages"}


def module_name(name: object) -> str:
    # A spawned worker runs the main script under another name.
    return str(name).replace("__mp_main__", "__main__")


def qualified_name(named: Any) -> str:
    module = module_name(getattr(named, "__module__", ""))
    return f"{module}.{named.__qualname__}".removeprefix("builtins.")


def library_of_globals(scope: Mapping[str, Any]) -> Library | None:
    """Return the library of the module with these globals, or None for the user's module."""
    if (name := scope.get("__name__")) in ("__main__", "__mp_main__"):
        return None
    if isinstance(file := scope.get("__file__"), str):
        return _library_at(file)
    if (spec := scope.get("__spec__")) is not None:
        return _library_by_spec(spec)
    # The submodules of a compiled extension have no file of their own.
    return library_of_module(name.rpartition(".")[0]) if isinstance(name, str) else None


def library_of_module(name: object) -> Library | None:
    """Return the library of an imported module, or None if it is the user's or not imported."""
    module = sys.modules.get(name) if isinstance(name, str) else None
    return None if module is None else library_of_globals(getattr(module, "__dict__", {}))


def library_to_import(name: str) -> Library | None:
    """Return the library that importing `name` would load, without loading it."""
    if (package := name.partition(".")[0]) in sys.modules:
        return library_of_module(package)
    spec = importlib.util.find_spec(package)
    return None if spec is None else _library_by_spec(spec)


def exported_name(value: Any) -> tuple[str, Library] | None:
    """Return the name and library of a function or class, if that name leads back to it."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(name, str) or (library := library_of_module(module)) is None:
        return None
    exported: Any = sys.modules[str(module)]
    for step in name.split("."):
        exported = getattr(exported, "__dict__", {}).get(step)
    if isinstance(exported, staticmethod | classmethod):
        exported = exported.__func__
    return (f"{module}.{name}", library) if exported is value else None


def precision_settings() -> dict[str, str]:
    """Return this thread's settings of torch and JAX that change the dtypes of results.

    Defaults are left out, so that importing a framework changes no key.
    """
    settings = {}
    if torch := sys.modules.get("torch"):
        # Another thread may still be importing it, and before 2.4 autocast takes no device.
        with suppress(AttributeError, TypeError):
            if (dtype := torch.get_default_dtype()) is not torch.float32:
                settings["torch default"] = str(dtype)
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                settings[f"torch autocast {device}"] = str(torch.get_autocast_dtype(device))
    if getattr(getattr(sys.modules.get("jax"), "config", None), "jax_enable_x64", False):
        settings["jax default"] = "float64"
    return settings


def _is_mutable(cls: type) -> bool:
    return bool(cls.__flags__ & _HEAP_TYPE and not cls.__flags__ & _IMMUTABLE_TYPE)


def is_written_in_python(cls: type) -> bool:
    """Return whether a class adds no compiled state to its instances."""
    return _is_mutable(cls) and cls.__basicsize__ <= _EMPTY_INSTANCE_BYTES


def library_class_name(cls: type) -> tuple[str, Library | None] | None:
    """Return a class's name and library, or None if it is the user's or was made at run time."""
    if _is_mutable(cls):
        return exported_name(cls)
    # A compiled class may not be exported under its name.
    return qualified_name(cls), library_of_module(cls.__module__)


@functools.lru_cache(maxsize=1024)
def library_that_exports(value: Any, name: str) -> Library | None:
    """Search all modules for an object that has no `__module__`, such as a SciPy ufunc."""
    for module in sorted(sys.modules):
        is_exported = getattr(sys.modules.get(module), "__dict__", {}).get(name) is value
        if is_exported and (library := library_of_module(module)):
            return library
    return None


def _library_by_spec(spec: importlib.machinery.ModuleSpec) -> Library | None:
    if spec.origin in ("built-in", "frozen"):
        return _PYTHON
    if spec.origin is not None:
        return _library_at(spec.origin)
    parts = [_library_at(folder) for folder in spec.submodule_search_locations or ()]
    return parts[0] if parts and all(parts) else None  # a namespace package


@functools.cache
def _library_at(file: str) -> Library | None:
    path = Path(os.path.realpath(file))
    if path.is_relative_to(Path(os.path.realpath(casstore.__file__)).parent):
        return "casstore", casstore.__version__
    # Some installers fill an environment with symbolic links, so try the unresolved path too.
    for parts in (path.parts, Path(file).absolute().parts):
        for index in reversed(range(len(parts) - 1)):
            if parts[index] in _SITE_FOLDERS:
                package = parts[index + 1]
                return package.partition(".")[0], _version(Path(*parts[: index + 1]), package)
    if any(path.is_relative_to(folder) for folder in _standard_folders()):
        return _PYTHON
    if file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):  # the user's compiled code
        return path.name, blake3(path.read_bytes()).hexdigest(16)
    return None


@functools.cache
def _standard_folders() -> set[str]:
    folders = sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED")
    return {os.path.realpath(folder) for folder in folders if folder}


@functools.cache
def _version(site: Path, package: str) -> str:
    """Return a string that changes when a top-level package is reinstalled with other content."""
    versions = []
    for record in _records(site).get(package, []):
        # A package installed from a folder or a repository often changes under one version number.
        is_direct = record.with_name("direct_url.json").exists()
        versions += [record.parent.stem, _digest_of_sources(record, package) if is_direct else ""]
    if versions:
        return " ".join(versions)
    files = [site / package, *sorted((site / package).rglob("*"))]
    files = [file for file in files if file.is_file() and file.suffix != ".pyc"]
    states = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return blake3(repr(states).encode()).hexdigest(16)


@functools.cache
def _records(site: Path) -> dict[str, list[Path]]:
    """Map each top-level name to its RECORD files. `importlib.metadata` would take seconds."""
    records: dict[str, list[Path]] = {}
    for record in sorted(site.glob("*.dist-info/RECORD")):
        lines = record.read_text("utf-8", "replace").splitlines()
        for top in {line.partition("/")[0].partition(",")[0] for line in lines}:
            records.setdefault(top, []).append(record)
    return records


def _digest_of_sources(record: Path, package: str) -> str:
    lines = record.read_bytes().splitlines()
    own = sorted(line for line in lines if line.startswith(package.encode()) and b"=" in line)
    return blake3(b"\n".join(own)).hexdigest(16)
