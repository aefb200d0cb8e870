"""JAX's persistent compilation cache, in a store.

JAX executes the programs in its cache. Share the store only with people you trust to run code.
"""

import importlib
import inspect
import os
from pathlib import Path
from typing import Any

import jax

from casstore import Store
from casstore._core import Repository, require_version
from casstore.cache import Cache
from casstore.store import Location

__all__ = ["install"]

_NAMESPACE = "jax"
_HOOK = "get_file_cache"


def install(location: Location | Store, *, max_bytes: int | None = None) -> None:
    """Keep JAX's compiled programs in the store at `location`, in atomic, verified entries.

    `max_bytes` limits their total size, and defaults to `jax_compilation_cache_max_size`. Pass a
    `Store` to choose its options. If this version of JAX is not supported, or lacks the private
    hook that casstore replaces, this raises `RuntimeError` and changes nothing.
    """
    require_version("jax")
    module = _hooked_module()
    store = location if isinstance(location, Store) else Store(location)
    Cache(store, _NAMESPACE, max_bytes=max_bytes)  # check `max_bytes` now, not when compiling
    current = getattr(module, _HOOK)
    original = current.original if isinstance(current, _Hook) else current
    setattr(module, _HOOK, _Hook(module, original, store, max_bytes))
    options = {"jax_compilation_cache_dir": store.location}
    if Repository.of(store).directory is None:
        # XLA's own caches need a folder, and its path would become part of every key.
        options["jax_persistent_cache_enable_xla_caches"] = "none"
    for option, value in options.items():
        jax.config.update(option, value)  # type: ignore[no-untyped-call]
    module.reset_cache()


def _hooked_module() -> Any:
    try:
        module = importlib.import_module("jax._src.compilation_cache")
    except ImportError as error:
        raise _unsupported_jax(str(error)) from None
    for name in (_HOOK, "reset_cache", "CacheInterface"):
        if not hasattr(module, name):
            raise _unsupported_jax(f"{module.__name__} has no {name}")
    if len(inspect.signature(getattr(module, _HOOK)).parameters) != 1:
        raise _unsupported_jax(f"{_HOOK} no longer takes just a path")
    functions = filter(inspect.isfunction, vars(module).values())
    if not any(_HOOK in function.__code__.co_names for function in functions):
        raise _unsupported_jax(f"{module.__name__} no longer calls {_HOOK}")
    if unknown := set(module.CacheInterface.__abstractmethods__) - {"get", "put"}:
        raise _unsupported_jax(f"CacheInterface now needs {min(unknown)}")
    return module


def _unsupported_jax(reason: str) -> RuntimeError:
    return RuntimeError(
        f"casstore cannot hook the compilation cache of JAX {jax.__version__}: {reason}. Upgrade "
        "casstore, or use JAX's own cache by setting jax_compilation_cache_dir"
    )


class _Hook:
    """Replaces `get_file_cache`, which JAX calls at its first compilation after a reset."""

    def __init__(self, module: Any, original: Any, store: Store, max_bytes: int | None) -> None:
        self.original = original
        self._module = module
        self._store = store
        self._max_bytes = max_bytes

    def __call__(self, path: str) -> Any:
        if os.fspath(path) != self._store.location:  # the program has since chosen another cache
            return self.original(path)
        options, max_bytes = jax.config.values, self._max_bytes
        if max_bytes is None and options.get("jax_compilation_cache_max_size", -1) != -1:
            max_bytes = options["jax_compilation_cache_max_size"]
        cache = _compile_cache(self._module.CacheInterface, self._store, max_bytes)
        if options.get("jax_compilation_cache_check_contents"):
            if not hasattr(self._module, "VerificationCache"):
                raise _unsupported_jax(
                    "jax_compilation_cache_check_contents has no VerificationCache"
                )
            cache = self._module.VerificationCache(cache)
        return cache, path


def _compile_cache(interface: Any, store: Store, max_bytes: int | None) -> Any:
    """Make JAX's cache object. The class is local because its base may be missing at import."""
    cache = Cache(store, _NAMESPACE, max_bytes=max_bytes)

    class CompileCache(interface):  # type: ignore[misc]
        _path = Path(store.location)

        def get(self, key: str) -> Any:
            return cache.get(_check_key(key))

        def put(self, key: str, value: bytes) -> None:
            cache.put(_check_key(key), value)

    return CompileCache()


def _check_key(key: str) -> str:
    if not key:
        raise ValueError("key cannot be empty")
    return key
