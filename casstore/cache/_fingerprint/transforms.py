"""Fingerprints a dataset's transform, and decides whether its results may be cached."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from casstore.cache._fingerprint.fingerprint import Options
from casstore.cache._fingerprint.keys import EncodedKey, UncacheableError, digest_of_key
from casstore.cache._fingerprint.randomness import has_drawn, random_state
from casstore.cache._fingerprint.tracking import Reading, Refusals, Tracker
from casstore.errors import UnsupportedValueError


class Version(NamedTuple):
    """A transform as it is at one moment."""

    digest: str
    reading: Reading | None


class Transform:
    """The identity of a transform: the fingerprint of its code, the user's `given` value, or both.

    `parts` returns the code, and other values that count. `option` names the argument through which
    the user gives a value, for messages. With that value, code that cannot be described or that
    changes its own state is accepted.
    """

    def __init__(
        self,
        parts: Callable[[], tuple[Any, Any]] | None,
        store_folder: str,
        *,
        given: Any = None,
        option: str = "fingerprint=",
        scratch: Mapping[type, str] | None = None,
    ) -> None:
        self._tracker = parts and Tracker(parts, Options(scratch=scratch or {}), store_folder)
        self._option = option
        self.given_digest = None if given is None else EncodedKey(given, root=option[:-1]).digest()
        self._refusals, self._has_warned = Refusals(), False

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what has been reported, because a transform may hold its own dataset."""
        return {**vars(self), "_refusals": Refusals(), "_has_warned": False}

    def check(self) -> None:
        """Raise if the transform plainly holds something that cannot be described."""
        reading = self._tracker.read() if self._tracker and self.given_digest is None else None
        if reading is not None and reading.fingerprint.is_error:
            raise UnsupportedValueError(self._explain(reading))

    def version(self, classes: Sequence[type]) -> Version:
        """Identify the transform, with the classes of an item, whose methods it may call."""
        if self._tracker is None:
            return Version(self.given_digest or "", None)
        reading = self._tracker.read(classes if self.given_digest is None else ())
        if reading.problem is not None and self.given_digest is None:
            raise UncacheableError(self._explain(reading))
        digest = None if reading.problem else reading.digest()
        return Version(digest_of_key((digest, self.given_digest)), reading)

    def _explain(self, reading: Reading) -> str:
        return (
            f"the transform cannot be fingerprinted ({reading.problem}): pass {self._option}, "
            "and change it whenever the transform changes"
        )

    def run(self, version: Version, compute: Callable[[Any], Any], item: Any) -> tuple[Any, bool]:
        """Return `compute(item)`, and whether that result may be cached under `version`."""
        reading, is_given = version.reading, self.given_digest is not None
        code = reading and reading.fingerprint
        watched = (code.random_classes, code.seeded) if code else ((), ())
        before = random_state(*watched)
        with reading.computing() if reading else nullcontext():
            value = compute(item)
            change = reading.find_change(accept=is_given) if reading else None
        draws = (code and code.makes_unseeded_generator) or has_drawn(
            before, random_state(*watched)
        )
        if draws and not self._has_warned:
            self._has_warned = True
            warnings.warn(self._randomness_warning(), RuntimeWarning, stacklevel=4)
        if not draws:
            self._refusals.report(change, "the transform", f"pass {self._option}")
        return value, change is None and (is_given or not draws)

    def _randomness_warning(self) -> str:
        outcome = "its first results are cached permanently"
        if self.given_digest is None:
            outcome = f"its results are not cached, unless you pass {self._option}"
        place = "in then=" if self._option == "fingerprint=" else "in a Randomizable transform"
        return f"the transform draws random numbers, so {outcome}. Put augmentation {place}"
