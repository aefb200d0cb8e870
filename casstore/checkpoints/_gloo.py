"""The ranks of a torch job, connected by a gloo group that training does not use.

Every message goes to or from rank 0. Unlike a collective, that shows which rank has failed.
"""

import itertools
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from casstore._core import require_version
from casstore.checkpoints._ranks import Ranks, no_result
from casstore.errors import CasStoreError, CorruptError, MismatchError

R = TypeVar("R")

_DEFAULT_TIMEOUT = timedelta(minutes=10)
_SHARED = "_casstore_is_shared"  # marks an error that all ranks have
_groups = itertools.count()


class _Message(NamedTuple):
    call: str = ""
    content: Any = None
    error: Exception | None = None
    is_fatal: bool = False
    """Whether the error leaves the ranks out of step."""


class GlooRanks(Ranks):
    def __init__(self) -> None:
        require_version("torch")
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError(
                "distributed=True needs a process group: call "
                "torch.distributed.init_process_group first, or leave the option out"
            )
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._timeout = _timeout_of_job()
        self._group: Any = None
        self._ending = ""
        self.is_connected = False
        self.connect()

    def connect(self) -> None:
        if not self.is_connected:
            # Unlike one from `new_group`, this group closes its sockets when it is dropped.
            c10d: Any = dist.distributed_c10d
            store = c10d.PrefixStore(f"casstore/{next(_groups)}", c10d._get_default_store())
            try:
                self._group = dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)
            except RuntimeError as error:
                raise CasStoreError(
                    "the ranks could not connect: with distributed=True, every rank must open the "
                    f"run, and gloo must work between their hosts. {error}"
                ) from error
            self.is_connected = True

    def leave(self, cause: str = "this rank has left the run after an error") -> None:
        if self.is_connected:
            self._group, self._ending, self.is_connected = None, cause, False

    def require_connected(self) -> None:
        if not self.is_connected:
            raise CasStoreError(f"the ranks are no longer connected: {self._ending}")

    def exchange(
        self, call: str, message: Any = None, decide: Callable[[list[Any]], R] = no_result
    ) -> R:
        return self._round(_Message(call, message), decide)

    def lead(self, call: str, work: Callable[[], R]) -> R:
        def decide(_: list[Any]) -> R:
            with self._keeping_alive():
                return work()

        return self._round(_Message(call), decide)

    def fail(self, error: Exception) -> None:
        if not hasattr(error, _SHARED):
            with suppress(Exception):
                self._round(_Message(error=self._portable(error)), no_result)

    def _round(self, own: _Message, decide: Callable[[list[Any]], R]) -> R:
        self.require_connected()
        data = b"" if self.is_leader else pickle.dumps(own)
        try:
            reply = self._answer(own, decide) if self.is_leader else self._ask(data)
        except BaseException:
            self.leave()
            raise
        if reply.error is None:
            return cast(R, reply.content)
        if reply.is_fatal:
            self.leave(str(reply.error))
        setattr(reply.error, _SHARED, True)
        raise reply.error

    def _ask(self, data: bytes) -> _Message:
        self._send(0, data)
        return self._receive(0)

    def _answer(self, own: _Message, decide: Callable[[list[Any]], Any]) -> _Message:
        messages = [own, *map(self._receive, range(1, self.size))]
        try:
            reply = _problem_in(messages) or _Message(
                content=decide([each.content for each in messages])
            )
            data = pickle.dumps(reply)
        except Exception as error:
            reply, data = _Message(error=error), pickle.dumps(_Message(error=self._portable(error)))
        self._send_to_all(data)
        return reply

    def _portable(self, error: Exception) -> Exception:
        """Return a copy of an error that can be sent, and that names this rank."""
        try:
            copy: Exception = pickle.loads(pickle.dumps(error))
        except Exception:  # an error may hold anything, and its constructor may take anything
            copy = CasStoreError(f"{type(error).__name__}: {error}")
        if hasattr(copy, _SHARED):
            return copy
        if len(copy.args) == 1 and isinstance(copy.args[0], str):
            copy.args = (f"on rank {self.rank}: {copy.args[0]}",)
        else:
            copy.add_note(f"on rank {self.rank}")
        return copy

    @contextmanager
    def _keeping_alive(self) -> Iterator[None]:
        """Send empty messages during the block, so that the waiting ranks do not time out."""
        is_done = threading.Event()

        def beat() -> None:
            while not is_done.wait(self._timeout.total_seconds() / 4):
                self._send_to_all(b"")

        (thread := threading.Thread(target=beat, name="casstore-ranks", daemon=True)).start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()

    def _send_to_all(self, data: bytes) -> None:
        for rank in range(1, self.size):
            self._send(rank, data)

    def _send(self, rank: int, data: bytes) -> None:
        with suppress(RuntimeError):  # the next `_receive` from that rank reports it
            self._group.send([torch.tensor([len(data)], device="cpu")], rank, 0).wait()
            if data:
                payload = torch.frombuffer(bytearray(data), dtype=torch.uint8)
                self._group.send([payload], rank, 0).wait()

    def _receive(self, rank: int) -> _Message:
        try:
            size = torch.tensor([0], device="cpu")
            while not size.item():
                self._group.recv([size], rank, 0).wait()
            data = bytearray(int(size.item()))
            self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
        except RuntimeError:
            problem = (
                f"rank {rank} has died or left the run, or some rank did not make the same call "
                f"within the process group's timeout of {self._timeout.total_seconds():g} seconds"
            )
            return _Message(error=CasStoreError(problem), is_fatal=True)
        return cast(_Message, pickle.loads(data))


def _problem_in(messages: list[_Message]) -> _Message | None:
    if failed := [each for each in messages if each.error is not None]:
        # Damage comes last, because the ranks answer it by trying another step.
        return min(failed, key=lambda at: (not at.is_fatal, isinstance(at.error, CorruptError)))
    for rank, each in enumerate(messages):
        if each.call != messages[0].call:
            problem = (
                f"rank 0 is about to {messages[0].call}, but rank {rank} to {each.call}: "
                "with distributed=True, every rank must make the same calls"
            )
            return _Message(error=MismatchError(problem), is_fatal=True)
    return None


def _timeout_of_job() -> timedelta:
    """Return the timeout of the default group, for which torch has no public accessor."""
    world: Any = dist.group.WORLD
    with suppress(AttributeError, IndexError, RuntimeError):
        return cast(timedelta, world._get_backend(world._device_types[0]).options._timeout)
    return _DEFAULT_TIMEOUT
