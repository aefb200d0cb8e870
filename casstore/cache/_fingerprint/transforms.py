"""A dataset's transform: what it counts as in a key, and whether its results may be kept."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from casstore.cache._fingerprint.fingerprint import Fingerprint
from casstore.cache._fingerprint.keys import EncodedKey, UncacheableError
from casstore.cache._fingerprint.randomness import has_drawn, random_state
from casstore.errors import UnsupportedValueError

_REMEMBERED_CLASSES = 256


class Transform:
    """The fingerprint of `code`, if any, and what the user has `given` through `option`.

    What is given stands for all that cannot be described. The code is described again whenever one
    of the variables that it reads has been assigned.
    """

    def __init__(
        self, code: Any, also: Any, given: Any, option: str, scratch: Mapping[type, str] | None
    ) -> None:
        self._code, self._also, self._option, self._scratch = code, also, option, scratch
        self.given_digest = None if given is None else EncodedKey(given, root=option[:-1]).digest()
        self._described: Fingerprint | None = None
        self._of_classes: dict[tuple[type, ...], tuple[Fingerprint, str]] = {}
        self._problem: str | None = None
        self._digest = self.given_digest or ""
        self._random_classes: set[type] = set()
        self._seeded: set[str] = set()
        self._always_draws = self._has_warned = False
        if code is not None and self._describe().is_error and self._problem:
            raise UnsupportedValueError(self._problem)

    def __getstate__(self) -> dict[str, Any]:
        """Another process takes the digest as it stands, so that a loader's workers agree."""
        return {**vars(self), "_code": None, "_also": None, "_described": None, "_of_classes": {}}

    def _describe(self) -> Fingerprint:
        described = Fingerprint(self._code, also=self._also, scratch=self._scratch)
        digest = None if described.problem else described.digest()
        self._digest = EncodedKey((digest, self.given_digest)).digest()
        self._problem = self._problem_of(described, "the transform")
        self._note_randomness(described)
        self._described = described  # last, so that another thread never sees it with an old digest
        return described

    def _problem_of(self, described: Fingerprint, what: str) -> str | None:
        if described.problem is None or self.given_digest is not None:
            return None
        return (
            f"{what} cannot be fingerprinted ({described.problem}): pass {self._option}, "
            f"and change it whenever {what} changes"
        )

    def _note_randomness(self, described: Fingerprint) -> None:
        self._random_classes = self._random_classes | described.random_classes
        self._seeded = self._seeded | described.seeded
        self._always_draws |= described.makes_unseeded_generator

    def digest(self) -> str:
        if self._described is not None and not self._described.is_current():
            self._describe()
        if self._problem is not None:
            raise UncacheableError(self._problem)
        return self._digest

    def digest_of_classes(self, classes: list[type]) -> str:
        """Digest the code of an item's classes, which the transform may call."""
        if not classes or self.given_digest is not None:
            return ""
        known = self._of_classes.get(key := tuple(classes))
        if known is None or not known[0].is_current():
            if len(self._of_classes) >= _REMEMBERED_CLASSES:
                self._of_classes = {}
            described = Fingerprint(key)
            self._note_randomness(described)
            known = self._of_classes[key] = described, described.digest()
        if (problem := self._problem_of(known[0], "the item's class")) is not None:
            raise UncacheableError(problem)
        return known[1]

    def run(self, compute: Callable[[Any], Any], item: Any) -> tuple[Any, bool]:
        """Compute a result, and say whether it may be kept."""
        watched = self._random_classes, self._seeded
        before = random_state(*watched)
        try:
            value = compute(item)
        finally:
            classes = [described for described, _ in list(self._of_classes.values())]
            for described in filter(None, [self._described, *classes]):
                described.accept_changes()
        if not (self._always_draws or has_drawn(before, random_state(*watched))):
            return value, True
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(self._about_randomness(), RuntimeWarning, stacklevel=4)
        return value, self.given_digest is not None

    def _about_randomness(self) -> str:
        outcome = "its first draws are cached for good"
        if self.given_digest is None:
            outcome = f"its results are not cached, unless you pass {self._option}"
        place = "in then=" if self._option == "fingerprint=" else "in a Randomizable transform"
        return f"the transform draws random numbers, so {outcome}. Augmentation belongs {place}"
