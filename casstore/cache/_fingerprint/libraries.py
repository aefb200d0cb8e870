"""Tells installed libraries, which count by version, from the user's code, by where each lives."""

import functools
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from blake3 import blake3

import casstore

Library = tuple[str, str]
"""A name and a version."""

_PYTHON: Library = "python", "{}.{}".format(*sys.version_info)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_SITE_FOLDERS = {"site-packages", "dist-packages"}


def module_name(name: object) -> str:
    # A spawned worker runs the main script under another name.
    return str(name).replace("__mp_main__", "__main__")


def qualified_name(named: Any) -> str:
    module = module_name(getattr(named, "__module__", ""))
    return f"{module}.{named.__qualname__}".removeprefix("builtins.")


def library_of(scope: Mapping[str, Any]) -> Library | None:
    """The library of the module that has these globals. None for the user's own."""
    if (name := scope.get("__name__")) in ("__main__", "__mp_main__"):
        return None
    if isinstance(file := scope.get("__file__"), str):
        return _library_at(file)
    if (spec := scope.get("__spec__")) is not None:
        return _library_by_spec(spec)
    # An extension's inner modules have no file of their own.
    return library_named(name.rpartition(".")[0]) if isinstance(name, str) else None


def library_named(name: object) -> Library | None:
    """The library of a module that has been imported."""
    module = sys.modules.get(name) if isinstance(name, str) else None
    return None if module is None else library_of(getattr(module, "__dict__", {}))


def library_to_import(name: str) -> Library | None:
    """The library that an import would load, without loading it."""
    if (package := name.partition(".")[0]) in sys.modules:
        return library_named(package)
    spec = importlib.util.find_spec(package)
    return None if spec is None else _library_by_spec(spec)


def library_name_of(value: Any) -> tuple[str, Library] | None:
    """The name under which a library holds this very function or class, and that library."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(name, str) or (library := library_named(module)) is None:
        return None
    found: Any = sys.modules[str(module)]
    for step in name.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    if isinstance(found, staticmethod | classmethod):
        found = found.__func__
    return (f"{module}.{name}", library) if found is value else None


def library_class(cls: type) -> tuple[str, Library | None] | None:
    """The name and library of a class. None for the user's, and for one made at run time."""
    if cls.__flags__ & _HEAP_TYPE and not cls.__flags__ & _IMMUTABLE_TYPE:
        return library_name_of(cls)
    return qualified_name(cls), library_named(cls.__module__)  # compiled, and maybe not exported


@functools.lru_cache(maxsize=1024)
def library_that_exports(value: Any, name: str) -> Library | None:
    """Search for an object that does not know its module, such as one of SciPy's ufuncs."""
    for module in sorted(sys.modules):
        has_it = getattr(sys.modules.get(module), "__dict__", {}).get(name) is value
        if has_it and (library := library_named(module)):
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
    # Some installers fill an environment with links, so the path as it was given counts too.
    for parts in (path.parts, Path(file).absolute().parts):
        for at in reversed(range(len(parts) - 1)):
            if parts[at] in _SITE_FOLDERS:
                package = parts[at + 1]
                return package.partition(".")[0], _version(Path(*parts[: at + 1]), package)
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
    """What changes when a top-level file or folder is installed anew with other content."""
    versions = []
    for record in _records(site).get(package, []):
        # What is installed from a folder or a repository is often edited under one version.
        is_direct = record.with_name("direct_url.json").exists()
        versions += [record.parent.stem, _digest_of_sources(record, package) if is_direct else ""]
    if versions:
        return " ".join(versions)
    files = [site / package, *sorted((site / package).rglob("*"))]
    states = [(f.name, f.stat()) for f in files if f.is_file() and f.suffix != ".pyc"]
    return blake3(repr([(n, s.st_size, s.st_mtime_ns) for n, s in states]).encode()).hexdigest(16)


@functools.cache
def _records(site: Path) -> dict[str, list[Path]]:
    """The distributions that installed each top-level name. `importlib.metadata` takes seconds."""
    found: dict[str, list[Path]] = {}
    for record in sorted(site.glob("*.dist-info/RECORD")):
        lines = record.read_text("utf-8", "replace").splitlines()
        for top in {line.partition("/")[0].partition(",")[0] for line in lines}:
            found.setdefault(top, []).append(record)
    return found


def _digest_of_sources(record: Path, package: str) -> str:
    lines = record.read_bytes().splitlines()
    own = sorted(line for line in lines if line.startswith(package.encode()) and b"=" in line)
    return blake3(b"\n".join(own)).hexdigest(16)
