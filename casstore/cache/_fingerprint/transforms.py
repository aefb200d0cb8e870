"""Fingerprints a dataset's transform, and decides whether its results may be cached."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import cachetools

from casstore.cache._fingerprint.contents import memo_lock
from casstore.cache._fingerprint.fingerprint import Fingerprint
from casstore.cache._fingerprint.keys import EncodedKey, UncacheableError
from casstore.cache._fingerprint.randomness import has_drawn, random_state
from casstore.errors import UnsupportedValueError


def _new_class_memo() -> cachetools.Cache[tuple[type, ...], tuple[Fingerprint, str]]:
    return cachetools.Cache(maxsize=256)


class Transform:
    """The identity of a transform: the fingerprint of `code`, the user's `given` value, or both.

    `option` names the argument through which the user gives that value, for messages. With a given
    value, code that cannot be described is accepted. The code is fingerprinted again whenever a
    variable that it reads has been assigned.
    """

    def __init__(
        self, code: Any, also: Any, given: Any, option: str, scratch: Mapping[type, str] | None
    ) -> None:
        self._code, self._also, self._option, self._scratch = code, also, option, scratch
        self.given_digest = None if given is None else EncodedKey(given, root=option[:-1]).digest()
        self._fingerprint: Fingerprint | None = None
        self._class_fingerprints = _new_class_memo()
        self._problem: str | None = None
        self._digest = self.given_digest or ""
        self._random_classes: set[type] = set()
        self._seeded: set[str] = set()
        self._always_draws = self._has_warned = False
        if code is not None and self._describe().is_error and self._problem:
            raise UnsupportedValueError(self._problem)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the digest without the code, so that all workers of a loader use the same one."""
        without_code = {**vars(self), "_code": None, "_also": None, "_fingerprint": None}
        return {**without_code, "_class_fingerprints": _new_class_memo()}

    def _describe(self) -> Fingerprint:
        fingerprint = Fingerprint(self._code, also=self._also, scratch=self._scratch)
        digest = None if fingerprint.problem else fingerprint.digest()
        self._digest = EncodedKey((digest, self.given_digest)).digest()
        self._problem = self._problem_of(fingerprint, "the transform")
        self._watch_generators(fingerprint)
        # Set this last, so that no other thread sees it together with the old digest.
        self._fingerprint = fingerprint
        return fingerprint

    def _problem_of(self, fingerprint: Fingerprint, what: str) -> str | None:
        if fingerprint.problem is None or self.given_digest is not None:
            return None
        return (
            f"{what} cannot be fingerprinted ({fingerprint.problem}): pass {self._option}, "
            f"and change it whenever {what} changes"
        )

    def _watch_generators(self, fingerprint: Fingerprint) -> None:
        self._random_classes = self._random_classes | fingerprint.random_classes
        self._seeded = self._seeded | fingerprint.seeded
        self._always_draws |= fingerprint.makes_unseeded_generator

    def digest(self) -> str:
        if self._fingerprint is not None and not self._fingerprint.is_current():
            self._describe()
        if self._problem is not None:
            raise UncacheableError(self._problem)
        return self._digest

    def digest_of_classes(self, classes: list[type]) -> str:
        """Digest the code of an item's classes, which the transform may call."""
        if not classes or self.given_digest is not None:
            return ""
        key = tuple(classes)
        with memo_lock():
            known = self._class_fingerprints.get(key)
        if known is None or not known[0].is_current():
            fingerprint = Fingerprint(key)
            self._watch_generators(fingerprint)
            known = fingerprint, fingerprint.digest()
            with memo_lock():
                self._class_fingerprints[key] = known
        if (problem := self._problem_of(known[0], "the item's class")) is not None:
            raise UncacheableError(problem)
        return known[1]

    def run(self, compute: Callable[[Any], Any], item: Any) -> tuple[Any, bool]:
        """Return `compute(item)`, and whether that result may be cached."""
        watched = self._random_classes, self._seeded
        before = random_state(*watched)
        try:
            value = compute(item)
        finally:
            with memo_lock():
                classes = [fingerprint for fingerprint, _ in self._class_fingerprints.values()]
            for fingerprint in filter(None, [self._fingerprint, *classes]):
                fingerprint.accept_changes()
        if not (self._always_draws or has_drawn(before, random_state(*watched))):
            return value, True
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(self._randomness_warning(), RuntimeWarning, stacklevel=4)
        return value, self.given_digest is not None

    def _randomness_warning(self) -> str:
        outcome = "its first results are cached permanently"
        if self.given_digest is None:
            outcome = f"its results are not cached, unless you pass {self._option}"
        place = "in then=" if self._option == "fingerprint=" else "in a Randomizable transform"
        return f"the transform draws random numbers, so {outcome}. Put augmentation {place}"
