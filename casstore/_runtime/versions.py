"""The supported versions of the libraries that casstore integrates with."""

import importlib
import re

_LIGHTNING = (2, 5), 3
SUPPORTED = {
    # The oldest version, and the first major version that is not supported
    "accelerate": ((1, 10), 2),
    "jax": ((0, 7), 1),
    "lightning": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "torch": ((2, 7), 3),
    "transformers": ((4, 57), 6),
}


def require_version(*libraries: str, error: type[Exception] = RuntimeError) -> None:
    """Raise `error` if the installed version of a library is outside its supported range."""
    for library in libraries:
        version = str(importlib.import_module(library).__version__)
        oldest, limit = SUPPORTED[library]
        if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) < (limit,):
            wanted = f"{library}>={oldest[0]}.{oldest[1]},<{limit}"
            raise error(f"casstore does not support {library} {version}: install '{wanted}'")
