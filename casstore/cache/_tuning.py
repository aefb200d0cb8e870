"""`TuneCache`, which remembers the fastest of several candidates on a device."""

import copy
import math
import re
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

from casstore import AsyncStore, Store
from casstore._core import PLAIN_TYPES, Flattened
from casstore.cache._claims import claiming
from casstore.cache._entries import MISS, Entries
from casstore.cache._fingerprint.fingerprint import Options
from casstore.cache._fingerprint.keys import UncacheableError, digest_of_key
from casstore.cache._fingerprint.tracking import Reading, Refusals, Tracker

_MIN_RUNS, _MAX_RUNS = 3, 100
_SECONDS_PER_CANDIDATE = 0.05


class _Result(NamedTuple):
    choice: Any
    timings: dict[str, float]


class TuneCache:
    """The results of autotuning on one kind of device, kept in memory and in a store.

    A result is found only with the checksum that it was stored with. Each result is a separate
    file, so processes that tune different keys cannot overwrite each other's results.
    """

    def __init__(self, store: Store | AsyncStore, device_id: str) -> None:
        if not isinstance(device_id, str):
            raise TypeError(f"device_id must be a str, not {type(device_id).__name__}")
        if not device_id:
            raise ValueError("device_id cannot be empty")
        self._store, self._device_id = store, device_id
        readable = re.sub(r"[^a-z0-9]+", "-", device_id.lower())[:100]
        self._entries = Entries(store, f"tune/{readable}", None)
        self._memory: dict[str, _Result] = {}
        self._refusals = Refusals()

    def __repr__(self) -> str:
        return f"TuneCache({self._store!r}, {self._device_id!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self._device_id)

    @staticmethod
    def checksum(candidates: Mapping[str, Any]) -> str:
        """Return the default checksum of `best`: the fingerprint of the candidates.

        Arrays count by dtype and shape only, because candidates hold the data that they are timed
        on. A part that cannot be described is left out: a choice changes the speed of a program,
        and not its results.
        """
        return _read(candidates).digest()

    def get(self, key: Any, checksum: Any) -> Any:
        """Return the choice that is stored for this key and checksum, or None."""
        if (result := self._find(self._digest(key, checksum))) is None:
            return None
        choice = result.choice
        return choice if type(choice) in PLAIN_TYPES else copy.deepcopy(choice)

    def timings(self, key: Any, checksum: Any) -> dict[str, float] | None:
        """Return what `best` measured by candidate name, or None. Failed candidates are omitted."""
        result = self._find(self._digest(key, checksum))
        return None if result is None else dict(result.timings)

    def put(self, key: Any, checksum: Any, choice: Any) -> None:
        """Store a choice that was made elsewhere: a name, an index, or other plain data."""
        if choice is None:
            raise ValueError("a choice cannot be None, because get() returns None for a miss")
        self._store_result(self._digest(key, checksum), _Result(choice, {}))

    def best(
        self,
        key: Any,
        candidates: Mapping[str, Any],
        *,
        measure: Callable[[Any], float] | None = None,
        checksum: Any = None,
    ) -> str:
        """Return the name of the candidate with the lowest `measure(candidate)`.

        Only one of all threads and processes that ask measures the candidates. By default, it times
        `candidate()`. A candidate that raises is skipped. If all raise, this raises `RuntimeError`.
        """
        reading = _read(candidates) if checksum is None else None
        digest = self._digest(key, checksum if reading is None else reading.digest())
        if (name := self._winner(digest, candidates)) is not None:
            return name
        _check_candidates(candidates)
        if not (measure is None or callable(measure)):
            raise TypeError(f"measure must be a function of one candidate, not {measure!r}")
        with nullcontext() if digest is None else claiming(self._entries, [digest]):
            if (name := self._winner(digest, candidates)) is None:
                timings = _measure_all(candidates, measure or _time_calls)
                name = min(timings, key=timings.__getitem__)
                digests = {digest}
                if reading is not None and digest is not None:
                    # Candidates may have set themselves up, or counted their calls.
                    digests.add(self._digest(key, self.checksum(candidates)))
                    if (change := reading.find_change()) is not None:
                        digests.clear()
                    self._refusals.report(change, "a candidate", "pass checksum=")
                for each in digests:
                    self._store_result(each, _Result(name, timings))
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

    def _store_result(self, digest: str | None, result: _Result) -> None:
        flattened = Flattened.of(result._asdict())
        if digest is not None:
            self._memory[digest] = copy.deepcopy(result)
            self._entries.write(digest, flattened)


def _read(candidates: Mapping[str, Any]) -> Reading:
    _check_candidates(candidates)
    by_name = dict(sorted(candidates.items()))
    return Tracker(lambda: (None, by_name), Options(array_content=False), "").read()


def _check_candidates(candidates: object) -> None:
    if not isinstance(candidates, Mapping) or not all(type(name) is str for name in candidates):
        raise TypeError("candidates must be a dict whose keys are str")
    if not candidates:
        raise ValueError("there are no candidates: pass at least one")


def _measure_all(
    candidates: Mapping[str, Any], measure: Callable[[Any], float]
) -> dict[str, float]:
    timings, failures = {}, {}
    for name, candidate in candidates.items():
        try:
            if math.isnan(timing := float(measure(candidate))) or timing == math.inf:
                raise ValueError(f"the measurement was {timing}")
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
    """Return the shortest time of several calls, after one call to warm up."""
    _wait_for_device(candidate())
    times: list[float] = []
    while len(times) < (_MAX_RUNS if sum(times) < _SECONDS_PER_CANDIDATE else _MIN_RUNS):
        start = time.perf_counter()
        _wait_for_device(candidate())
        times.append(time.perf_counter() - start)
    return min(times)


def _wait_for_device(result: Any) -> None:
    """Wait for the result, because frameworks return before the device has finished."""
    if (jax := sys.modules.get("jax")) is not None:
        jax.block_until_ready(result)
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if (cupy := sys.modules.get("cupy")) is not None and isinstance(result, cupy.ndarray):
        cupy.cuda.get_current_stream().synchronize()
