"""Temporarily intercepts the functions that transformers calls to write and read tensors.

transformers has no storage plug-in, and its saving code differs by model, adapter and subclass.
That code therefore runs unchanged on a temporary folder, where each tensor file is a placeholder.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

PLACEHOLDER = b"casstore has this file's content, and this is a placeholder: "

Handler = Callable[..., Any]
"""Receives the original function, the path, and the call's other arguments."""


class Interceptor:
    """Redirects calls of one function to a handler, if their path is inside the handler's folder.

    Other calls reach the original, so other threads and trainers are not affected. `aliases` are
    the "module:name" references to the function. `position` and `keyword` locate its path argument.
    """

    def __init__(self, aliases: Sequence[str], position: int, keyword: str) -> None:
        self._aliases, self._position, self._keyword = aliases, position, keyword
        self._handlers: dict[Path, Handler] = {}
        self._replaced: list[tuple[Any, str, Any]] = []
        self._lock = threading.Lock()

    @contextmanager
    def within(self, folder: Path, handler: Handler) -> Iterator[None]:
        with self._lock:
            if not self._handlers:
                self._replace()
            self._handlers = self._handlers | {folder: handler}  # a copy: `call` takes no lock
        try:
            yield
        finally:
            with self._lock:
                self._handlers = {
                    key: self._handlers[key] for key in self._handlers if key != folder
                }
                while self._replaced and not self._handlers:
                    setattr(*self._replaced.pop())

    def _replace(self) -> None:
        for module, _, name in (alias.partition(":") for alias in self._aliases):
            if module in sys.modules:
                owner = sys.modules[module]
                original = getattr(owner, name)
                self._replaced.append((owner, name, original))
                setattr(owner, name, _InterceptedFunction(self, original))

    def call(self, original: Any, /, *arguments: Any, **options: Any) -> Any:
        rest, named = list(arguments), dict(options)
        is_positional = len(rest) > self._position
        target = rest.pop(self._position) if is_positional else named.pop(self._keyword, None)
        if isinstance(target, str | os.PathLike):
            path = Path(os.path.abspath(target))
            for folder, handler in self._handlers.items():
                if path.is_relative_to(folder):
                    return handler(original, path, *rest, **named)
        return original(*arguments, **options)


class _InterceptedFunction:
    def __init__(self, interceptor: Interceptor, original: Any) -> None:
        self._interceptor, self.__wrapped__ = interceptor, original

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._interceptor.call(self.__wrapped__, *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:  # it may be pickled with a dataset, for a worker
        return partial, (self.__wrapped__,)


TORCH_SAVE = Interceptor(["torch:save"], 1, "f")
TORCH_LOAD = Interceptor(["torch:load"], 0, "f")
SAVE_FILE = Interceptor(
    [
        "safetensors.torch:save_file",
        "transformers.modeling_utils:safe_save_file",
        "peft.peft_model:safe_save_file",
    ],
    1,
    "filename",
)
SAFE_OPEN = Interceptor(
    [
        "safetensors.torch:safe_open",
        "transformers.modeling_utils:safe_open",
        "transformers.integrations.accelerate:safe_open",
    ],
    0,
    "filename",
)
