"""Chooses the steps that one `resume` tries, for both the blocking and the async form."""

import errno
import warnings

from casstore.checkpoints._mirror import Mirror
from casstore.checkpoints._steps import Steps
from casstore.errors import CorruptError, NotFoundError


class ResumeSearch:
    def __init__(self, local: Steps, mirror: Mirror | None) -> None:
        self._local, self._mirror = local, mirror
        self._failures: dict[int, Exception] = {}
        self._archived: set[int] = set()
        self._damaged_locally: set[int] = set()
        self._mirrored: list[int] = []

    def next_step(self) -> int | None:
        """Return the highest whole step that has not failed, after downloading it if necessary."""
        while True:
            local = self._list()
            if not (candidates := self._untried({*local, *self._mirrored})):
                break
            step = max(candidates)
            infos = [*self._local.infos([step], fresh=True).values()]
            if self._mirror is not None and step in self._mirrored:
                infos += self._mirror.infos([step]).values()
            if infos and all(info and info.is_archived for info in infos):
                self._archived.add(step)
            elif self._fetch(step, step in local):
                return step
        prefix = self._local.prefix
        if self._failures:
            cause, count = self._failures[max(self._failures)], len(self._failures)
            problem = f"none of the {count} checkpoints of {prefix!r} loads: {cause}"
            raise CorruptError(problem) from cause
        if self._archived:
            raise NotFoundError(
                f"{prefix!r} cannot be resumed, because all of its steps are archived: "
                f"load({max(self._archived)}) returns the keys that were kept"
            )
        return None

    def _untried(self, steps: set[int]) -> set[int]:
        return steps - self._failures.keys() - self._archived

    def _list(self) -> list[int]:
        """List both sides, and return the local steps."""
        try:
            if self._mirror is not None:
                self._mirror.refresh(is_resuming=True)
        except OSError as error:
            # A run must not restart from zero because its mirror is unreachable.
            if self._mirror is None or not self._untried(set(self._local.listing().steps)):
                raise
            warnings.warn(f"resuming without {self._mirror.location}: {error}", stacklevel=7)
            self._mirror = None
        listing = self._local.listing()
        self._mirrored = self._mirror.steps(listing.history) if self._mirror else []
        return listing.steps

    def _fetch(self, step: int, is_local: bool) -> bool:
        """Download a step if the mirror's copy is better. Return whether to try the local copy."""
        if self._mirror is None or step not in self._mirrored:
            return True
        try:
            self._mirror.fetch(step, replace_damaged=step in self._damaged_locally)
        except NotFoundError:  # the step may have been pruned meanwhile
            self._list()
            if step in self._mirrored:
                raise
            return False
        except CorruptError as error:
            if not is_local or step in self._damaged_locally:
                self._damaged_locally.add(step)
                self.record_failure(step, error)
                return False
        if (info := self._local.infos([step], fresh=True).get(step)) and info.is_archived:
            self._archived.add(step)
        return step not in self._archived

    def record_failure(self, step: int, error: Exception) -> None:
        """Record that a load failed. Raise `error` unless another copy or step is worth trying."""
        name = self._local.name(step)
        is_bad_medium = isinstance(error, OSError) and error.errno in (errno.EIO, errno.EBADMSG)
        if not is_bad_medium and not isinstance(error, CorruptError):
            if not isinstance(error, NotFoundError) or step in self._local.listing().steps:
                raise error
        elif step in self._mirrored and step not in self._damaged_locally:
            self._damaged_locally.add(step)
            warnings.warn(f"taking the checkpoint {name!r} from the mirror: {error}", stacklevel=6)
        else:
            self._failures[step] = error.with_traceback(None)  # the frames would keep arrays alive
            warnings.warn(f"skipping the checkpoint {name!r}: {error}", stacklevel=6)
