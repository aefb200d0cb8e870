"""The `CheckpointIO` plug-in, which saves, copies and removes checkpoints in call order."""

import errno
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.fabric.plugins import CheckpointIO as Base
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities import move_data_to_device

from casstore import BackgroundSave, Store
from casstore._core import GarbageList
from casstore.checkpoints._space import Space
from casstore.errors import ConflictError, NotFoundError
from casstore.integrations._lightning import encoding, pointers
from casstore.integrations._lightning.pointers import AnyPath, local_path, name_of

_MAX_LAGGING_SAVES = 2  # one for `save_top_k`, and one for `save_last`


@contextmanager
def explaining_errors(store: Store, path: AnyPath, name: str) -> Iterator[None]:
    """Explain the errors of reading the name that a path stands for."""
    try:
        yield
    except NotFoundError:
        problem = f"There is no {name!r} in {store.location}"
        if (pointer := pointers.read(local_path(path))) and pointer.store != store.location:
            problem += f", and it was saved to {pointer.store}"
        raise FileNotFoundError(errno.ENOENT, problem, str(path)) from None
    except ConflictError as error:
        error.add_note(f"{path} is only a copy of the pointer to {name!r}: use store.copy instead")
        raise


def load(store: Store, path: AnyPath, map_location: Any, weights_only: bool | None = None) -> Any:
    """Load a checkpoint by its path or its name. A real checkpoint file takes precedence."""
    if pointers.is_real_checkpoint(file := local_path(path)):
        options = {} if weights_only is None else {"weights_only": weights_only}
        return TorchCheckpointIO().load_checkpoint(file, map_location, **options)
    name, version = pointers.locate(store, path)
    with explaining_errors(store, path, name):
        checkpoint = encoding.load(store, name, version, trusted=weights_only is False)
    if isinstance(map_location, str | torch.device):
        return move_data_to_device(checkpoint, torch.device(map_location))
    return checkpoint


class _Job(NamedTuple):
    path: Path
    saving: BackgroundSave | None
    leaves_checkpoint: bool
    """Whether the checkpoint exists after the job. It is False for a removal."""
    future: Future[None]


class Plugin(Base):
    """The implementation of the public `CheckpointIO`.

    Pointers, copies, removals and garbage collection must wait for earlier saves to be durable,
    without stalling the training. They run as jobs on one thread, in call order. After a job fails,
    copies and removals are skipped until the failure has been raised.
    """

    def __init__(self, store: Store, deltas: bool) -> None:
        if not isinstance(deltas, bool):
            raise TypeError(f"deltas must be True or False, not {deltas!r}")
        super().__init__()
        self._store, self._deltas = store, deltas
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: list[_Job] = []
        self._has_failed = False
        self._spaces: dict[Path, Space] = {}  # by the folder of the checkpoints
        self._base: Path | None = None
        self._background_path: Path | None = None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: AnyPath, storage_options: Any = None
    ) -> None:
        """Store a checkpoint. It is durable on return, unless `ModelCheckpoint` is the caller."""
        if storage_options is not None:
            raise TypeError("storage_options is not supported: pass options to Store instead")
        file = local_path(path)
        self._raise_failure()
        if any(job.path == file and not job.saving for job in self._jobs):
            self._wait()  # otherwise a queued removal or copy would take effect after this save
        # If saves are frequent, limit how far their pointers and removals can fall behind.
        saves = [(job.saving, job.future) for job in self._jobs if job.saving]
        wait([future for saving, future in saves[:-_MAX_LAGGING_SAVES] if saving.done()])
        counts = {key: checkpoint.get(key) for key in ("epoch", "global_step")}
        meta = {key: count for key, count in counts.items() if type(count) is int}
        self._queue_save(file, encoding.encode(checkpoint), meta)
        if file != self._background_path:
            self._wait()

    def load_checkpoint(
        self, path: AnyPath, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load a stored checkpoint, or a file that Lightning wrote without casstore."""
        self._wait()
        checkpoint: dict[str, Any] = load(self._store, path, map_location or "cpu", weights_only)
        self._base = local_path(path)
        return checkpoint

    def remove_checkpoint(self, path: AnyPath) -> None:
        """Delete a checkpoint and free its space, once the saves before this call are durable."""
        file = local_path(path)
        self._raise_failure()
        is_idle = not self._jobs
        self._queue(file, partial(self._remove, file), leaves_checkpoint=False)
        if is_idle and self._background_path is None:
            self._wait()

    def teardown(self) -> None:
        """Wait for all saves and removals, and raise the first failure."""
        self._wait()

    # Called by hooks.py

    @contextmanager
    def _in_background(self, path: AnyPath) -> Iterator[None]:
        self._background_path = local_path(path)
        try:
            yield
        finally:
            self._background_path = None

    def _will_exist(self, path: Path) -> bool:
        """Return whether the store will have the checkpoint once the queued jobs have run."""
        outcomes = [job.leaves_checkpoint for job in self._jobs if job.path == path]
        return outcomes[-1] if outcomes else self._store.exists(name_of(path))

    def _is_pending(self, path: Path) -> bool:
        return any(job.path == path for job in self._jobs)

    def _link(self, source: Path, target: Path) -> None:
        self._raise_failure()
        self._queue(target, partial(self._copy, source, target))

    # The queue

    def _queue_save(self, file: Path, value: Any, meta: dict[str, Any]) -> None:
        base = self._base if self._deltas and self._base and self._will_exist(self._base) else None
        if not self._is_pending(file):
            pointers.keep_if_moved(self._store, file)
        replaced = self._note_replaced(file)
        saving = self._start_save(name_of(file), value, meta, name_of(base) if base else None)
        self._base = file
        self._queue(file, partial(self._finish_save, file, saving, replaced), saving=saving)

    def _start_save(self, name: str, value: Any, meta: Any, base: str | None) -> BackgroundSave:
        return self._store.save_in_background(name, value, meta=meta, base=base)

    def _queue(
        self,
        path: Path,
        work: Callable[[], object],
        *,
        saving: BackgroundSave | None = None,
        leaves_checkpoint: bool = True,
    ) -> None:
        def run() -> None:
            if self._has_failed and saving is None:
                return
            try:
                work()
            except BaseException:
                self._has_failed = True
                raise

        self._thread = self._thread or ThreadPoolExecutor(1, "casstore-lightning")
        self._jobs.append(_Job(path, saving, leaves_checkpoint, self._thread.submit(run)))

    def _raise_failure(self) -> None:
        """Raise the first failure of a job, if any, and forget the jobs that have succeeded."""
        if self._has_failed:
            self._wait()
        self._forget_finished()

    def _forget_finished(self) -> None:
        while self._jobs and self._jobs[0].future.done() and not self._jobs[0].future.exception():
            del self._jobs[0]

    def _wait(self) -> None:
        # Loop, because a signal handler may queue another save during the wait.
        while pending := [job.future for job in self._jobs if not job.future.done()]:
            wait(pending)
        thread, jobs = self._thread, self._jobs
        self._thread, self._jobs, self._has_failed = None, [], False
        if thread is not None:
            thread.shutdown()  # a forked child would inherit the executor without its thread
        for space in list(self._spaces.values()) if jobs else ():
            space.finish()
        for job in jobs:
            if (error := job.future.exception()) is not None:
                error.add_note(f"raised for the checkpoint {job.path}")
                raise error

    def _space_of(self, path: Path) -> Space:
        if (folder := path.parent) not in self._spaces:
            self._spaces[folder] = Space(self._store, name_of(folder))
        return self._spaces[folder]

    def _note_replaced(self, path: Path) -> list[GarbageList]:
        """Record the chunks of the version that the next save replaces, once that is stored."""
        space, noted = self._space_of(path), list[GarbageList]()

        def note(_: object = None) -> None:
            noted.append(space.note([name_of(path)]))

        if pending := [job.saving for job in self._jobs if job.saving and job.path == path]:
            Future.add_done_callback(pending[-1], note)  # it runs before the next save begins
        else:
            note()
        return noted

    def _finish_save(self, path: Path, saving: BackgroundSave, replaced: list[GarbageList]) -> None:
        try:
            pointers.write(path, self._store, saving.result())
        finally:
            for garbage in replaced:
                self._space_of(path).release(garbage)

    def _copy(self, source: Path, target: Path) -> None:
        pointers.keep_if_moved(self._store, target)
        with self._space_of(target).releasing([name := name_of(target)]):
            pointers.write(target, self._store, self._store.copy(name_of(source), name))

    def _remove(self, path: Path) -> None:
        pointers.keep_if_moved(self._store, path)
        pointers.remove(path)  # first, so that no pointer outlives its checkpoint
        if self._store.exists(name := name_of(path)):
            with self._space_of(path).releasing([name]):
                self._store.delete(name)
