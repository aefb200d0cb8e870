"""The engine, which moves the bytes. The packages above it plan, and it executes whole batches."""

import os
import warnings
from functools import cache

from casstore._engine.interface import Engine

SETTING = "CASSTORE_ENGINE"
ADVICE = (
    "install Rust 1.88 or later (https://rustup.rs), "
    "and then install casstore again with pip's --force-reinstall --no-cache-dir"
)


def _choose() -> tuple[Engine, str | None]:
    """Return the engine, and the reason if it had to fall back to the Python engine."""
    if (wanted := os.environ.get(SETTING) or None) not in (None, "native", "python"):
        raise ValueError(f"{SETTING} must be 'native' or 'python', not {wanted!r}")
    problem = None
    if wanted != "python":
        try:
            from casstore._engine.native import NativeEngine

            return NativeEngine(), None
        except ImportError as error:
            problem = f"casstore's native engine is not available ({error})"
            if wanted == "native":
                raise ImportError(f"{problem}, but {SETTING} asks for it: {ADVICE}") from error
    from casstore._engine.python import PythonEngine

    return PythonEngine(), problem


engine, FALLBACK_REASON = _choose()
ENGINE = engine.name


@cache
def warn_once_if_fallback() -> None:
    if FALLBACK_REASON is not None:
        warnings.warn(
            f"{FALLBACK_REASON}, so the slower Python engine is used. To get the native one, "
            f"{ADVICE}. To silence this warning, set {SETTING}=python",
            RuntimeWarning,
            stacklevel=3,
        )
