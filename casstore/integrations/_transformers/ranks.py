"""The operations on a run that all ranks of a Trainer or an Accelerator take part in."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from accelerate.utils import gather_object

from casstore import BackgroundSave, Store
from casstore._core import Repository, Request, load_tree, tensors_in
from casstore.checkpoints._restoring import restore
from casstore.checkpoints._stored import is_archived
from casstore.errors import ConflictError, NotFoundError
from casstore.integrations._transformers.retention import FolderCheckpoints
from casstore.integrations._transformers.saving import merge_folders

T = TypeVar("T")

_FILES_OF_A_RANK = ("rng_state", "random_states")


class SharedRun:
    """A run of folders. A "saver" is a rank that commits checkpoints and chooses the steps."""

    def __init__(self, store: Store, run: FolderCheckpoints, *, is_saver: bool) -> None:
        self.store, self.run = store, run
        self.prefix = run.name(0).removesuffix("0")
        self.is_writer = is_saver or run.is_sharded
        self._is_saver = is_saver
        self._saves: list[BackgroundSave] = []

    def on_savers(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on the ranks that save. Every rank returns all results, or raises an error."""
        return _gather(work, self._is_saver)

    def on_writers(self, work: Callable[[], T]) -> list[T]:
        """Like `on_savers`, but every rank of a sharded run takes part."""
        return _gather(work, self.is_writer)

    def step_of(self, name: str) -> int | None:
        rest = name.removeprefix(self.prefix)
        return int(rest) if rest != name and rest.isdecimal() else None

    # Saving

    def save(
        self, step: int, files: dict[str, Any], sharded: dict[str, Any], metrics: dict[str, Any]
    ) -> None:
        """Start saving the union of all ranks' files, and this rank's part of `sharded`."""
        shared = files
        if self._is_saver and not sharded:  # another saver has the same files, except for these
            shared = {key: files[key] for key in files if key.startswith(_FILES_OF_A_RANK)}
        gathered = gather_object([shared])
        merged = {} if sharded else files
        for theirs in gathered:
            merged = merge_folders(merged, theirs)
        if self.is_writer:
            self._saves.append(self.run.save(step, merged | sharded, metrics))

    def raise_failure(self) -> None:
        while self._saves and self._saves[0].done():
            self._saves.pop(0).result()

    def finish_saves(self) -> None:
        """Wait for the saves only. Waiting for the mirror would hold up the other ranks."""
        try:
            self.on_writers(partial(self.run._finish_saves, None))
        finally:
            self._saves.clear()

    def forget_saves(self) -> None:
        self._saves.clear()

    def refuse_to_start_over(self, advice: str) -> None:
        def check() -> None:
            if not self.run._may_go_back() and (latest := self.run.latest) is not None:
                raise ConflictError(
                    f"training would start afresh, but {self.run.name(latest)!r} exists: {advice} "
                    "to resume() the run, or attach with restart=True to abandon its steps"
                )

        self.on_savers(check)

    # Resuming

    def is_stored(self, name: str) -> bool:
        """Return whether the store has a name, after fetching it from the mirror if necessary."""

        def exists() -> bool:
            if (step := self.step_of(name)) is not None:
                try:
                    self.run.load(step, keys=[])
                except NotFoundError:
                    return False
            return self.store.exists(name)

        return all(self.on_savers(exists))

    def require_resumable(self, name: str) -> None:
        def check() -> None:
            if is_archived(self.store.info(name).meta):
                raise ValueError(
                    f"{name!r} cannot be resumed, because keep_resumable has dropped its optimizer "
                    "state: load its model with from_pretrained, or resume a later step"
                )

        self.on_savers(check)

    def last_intact_step(self) -> int | None:
        """Return the highest step that every rank can load. Skip damaged steps with a warning."""
        if self.run.is_sharded:
            return (self.run._resume(self._verify) or [None])[0]
        steps = self.on_savers(lambda: (self.run.resume(mmap=True) or [None])[0])
        return None if None in steps else min(step for step in steps if step is not None)

    def _verify(self, name: str) -> None:
        """Verify a share of a step on each rank, one tensor at a time.

        Trainer reads a step's small files before it shards the model, so the step is chosen first.
        """
        ranks = self.run._ranks
        with ranks.sharing_errors():
            snapshot = Repository.of(self.store).snapshot(name)
            tensors = [tensor for _, tensor in tensors_in(snapshot.node())]
            for tensor in tensors[ranks.rank :: ranks.size]:
                load_tree(snapshot, tensor, Request(mmap=True))
            ranks.exchange(f"verify {name!r}")

    def restore(self, name: str, state: dict[str, Any]) -> None:
        """Load the keys of a sharded state from any name, in place."""
        restore(Repository.of(self.store), name, state, self.run._ranks)


def _gather(work: Callable[[], T], takes_part: bool) -> list[T]:
    outcomes: list[tuple[Any, Exception | None]] = []
    if takes_part:
        try:
            outcomes.append((work(), None))
        except Exception as error:
            outcomes.append((None, error))
    gathered = gather_object(outcomes)
    for _, failure in (*outcomes, *gathered):  # this rank's error first: it has a traceback
        if failure is not None:
            raise failure
    return [result for result, _ in gathered]
