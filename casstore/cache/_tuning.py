"""`TuneCache`: which of several candidates is the fastest on a device."""

import copy
import functools
import math
import re
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from casstore import AsyncStore, Store
from casstore._core import PLAIN_TYPES, Flattened
from casstore.cache._claims import claiming
from casstore.cache._entries import MISS, Entries
from casstore.cache._fingerprint.bytecode import code_digest
from casstore.cache._fingerprint.keys import EncodedKey, UncacheableError, digest_of_key
from casstore.cache._fingerprint.libraries import qualified_name
from casstore.errors import LimitError, UnsupportedValueError

_FEWEST_RUNS, _MOST_RUNS = 3, 100
_SECONDS_PER_CANDIDATE = 0.05


class _Result(NamedTuple):
    choice: Any
    timings: dict[str, float]


class TuneCache:
    """The results of autotuning on one kind of device, in memory and in a store.

    A result counts only under the checksum that it was stored with. Each is a file of its own, so
    processes that tune different keys cannot lose each other's.
    """

    def __init__(self, store: Store | AsyncStore, device_id: str) -> None:
        if not isinstance(device_id, str):
            raise TypeError(f"device_id is a str, not {type(device_id).__name__}")
        if not device_id:
            raise ValueError("device_id cannot be empty")
        self._store, self._device_id = store, device_id
        readable = re.sub(r"[^a-z0-9]+", "-", device_id.lower())[:100]
        self._entries = Entries(store, f"tune/{readable}", None)
        self._memory: dict[str, _Result] = {}

    def __repr__(self) -> str:
        return f"TuneCache({self._store!r}, {self._device_id!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self._device_id)

    @staticmethod
    def checksum(candidates: Mapping[str, Any]) -> str:
        """The checksum that `best` uses by default: of the names, and the code or the settings."""
        _check_candidates(candidates)
        return digest_of_key({name: _outline(each) for name, each in candidates.items()})

    def get(self, key: Any, checksum: Any) -> Any:
        """The choice stored for this key under this checksum, or None."""
        if (result := self._find(self._digest(key, checksum))) is None:
            return None
        choice = result.choice
        return choice if type(choice) in PLAIN_TYPES else copy.deepcopy(choice)

    def timings(self, key: Any, checksum: Any) -> dict[str, float] | None:
        """What `best` measured, by name, or None. Candidates that failed are left out."""
        result = self._find(self._digest(key, checksum))
        return None if result is None else dict(result.timings)

    def put(self, key: Any, checksum: Any, choice: Any) -> None:
        """Store a choice that was made elsewhere: a name, an index, or other plain data."""
        if choice is None:
            raise ValueError("a choice cannot be None, which is what get() gives for a miss")
        self._keep(self._digest(key, checksum), _Result(choice, {}))

    def best(
        self,
        key: Any,
        candidates: Mapping[str, Any],
        *,
        measure: Callable[[Any], float] | None = None,
        checksum: Any = None,
    ) -> str:
        """The name of the candidate with the lowest `measure(candidate)`.

        They are measured once, by one of all the threads and processes that ask. Those that raise
        are skipped; if all do, so does this. By default a candidate is timed as `candidate()`.
        """
        digest = self._digest(key, self.checksum(candidates) if checksum is None else checksum)
        if (name := self._winner(digest, candidates)) is not None:
            return name
        _check_candidates(candidates)
        if not (measure is None or callable(measure)):
            raise TypeError(f"measure is a function of one candidate, not {measure!r}")
        with nullcontext() if digest is None else claiming(self._entries, digest):
            if (name := self._winner(digest, candidates)) is None:
                timings = _measure_all(candidates, measure or _time_calls)
                name = min(timings, key=timings.__getitem__)
                self._keep(digest, _Result(name, timings))
            return name

    def _digest(self, key: Any, checksum: Any) -> str | None:
        try:
            return digest_of_key((key, checksum, self._device_id))
        except UncacheableError as error:
            warnings.warn(f"the choice is not cached: {error}", RuntimeWarning, stacklevel=3)
            return None

    def _find(self, digest: str | None) -> _Result | None:
        if digest is None:
            return None
        if (result := self._memory.get(digest)) is None:
            if (stored := self._entries.read(digest)) is MISS:
                return None
            result = self._memory.setdefault(digest, _Result(**stored))
        return result

    def _winner(self, digest: str | None, candidates: Mapping[str, Any]) -> str | None:
        if (result := self._find(digest)) is None:
            return None
        return name if isinstance(name := result.choice, str) and name in candidates else None

    def _keep(self, digest: str | None, result: _Result) -> None:
        flattened = Flattened.of(result._asdict())
        if digest is not None:
            self._memory[digest] = copy.deepcopy(result)
            self._entries.write(digest, flattened)


def _outline(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """A candidate's code and settings. Not its data, which a fingerprint would count.

    Candidates hold the arrays that they are timed on, and any of them gives a right result.
    """
    if id(value) in inside:
        return None
    of = functools.partial(_outline, inside=(*inside, id(value)))
    if isinstance(value, functools.partial):
        return "partial", of(value.func), of(value.args), of(value.keywords)
    if isinstance(value, MethodType):
        return "method", of(value.__func__), of(value.__self__)
    wrapped = of(value.__wrapped__) if callable(value) and hasattr(value, "__wrapped__") else None
    if isinstance(value, FunctionType):
        defaults = of(value.__defaults__), of(value.__kwdefaults__)
        return qualified_name(value), code_digest(value.__code__), defaults, wrapped
    with suppress(UnsupportedValueError, LimitError, UncacheableError):
        if not (encoded := EncodedKey(value, exact=True)).arrays:
            return encoded.digest()
    if type(value) in (list, tuple):
        return [of(each) for each in value]
    if type(value) is dict:
        return {repr(of(name)): of(each) for name, each in value.items()}
    name = getattr(value, "__name__", None)  # of a module, a builtin or a ufunc
    return qualified_name(type(value)), name if type(name) is str else None, wrapped


def _check_candidates(candidates: object) -> None:
    if not isinstance(candidates, Mapping) or not all(type(name) is str for name in candidates):
        raise TypeError("candidates is a dict whose keys, their names, are str")
    if not candidates:
        raise ValueError("there are no candidates")


def _measure_all(
    candidates: Mapping[str, Any], measure: Callable[[Any], float]
) -> dict[str, float]:
    timings, failures = {}, {}
    for name, candidate in candidates.items():
        try:
            if math.isnan(timing := float(measure(candidate))) or timing == math.inf:
                raise ValueError(f"it measured {timing}")
        except Exception as error:
            failures[name] = error
        else:
            timings[name] = timing
    if not timings:
        causes = "; ".join(f"{name}: {error!r}" for name, error in failures.items())
        errors = ExceptionGroup("the candidates' errors", list(failures.values()))
        raise RuntimeError(f"no candidate could be measured. {causes}") from errors
    return timings


def _time_calls(candidate: Callable[[], Any]) -> float:
    """The quickest of several calls, after one that may compile or fill caches."""
    _finish(candidate())
    times: list[float] = []
    while len(times) < (_MOST_RUNS if sum(times) < _SECONDS_PER_CANDIDATE else _FEWEST_RUNS):
        start = time.perf_counter()
        _finish(candidate())
        times.append(time.perf_counter() - start)
    return min(times)


def _finish(result: Any) -> None:
    """Wait for the device, because frameworks return before it is done."""
    if (jax := sys.modules.get("jax")) is not None:
        jax.block_until_ready(result)
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if (cupy := sys.modules.get("cupy")) is not None and isinstance(result, cupy.ndarray):
        cupy.cuda.get_current_stream().synchronize()
