"""How the processes of a run take each decision together. `Ranks` itself is one process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

R = TypeVar("R")


def no_result(messages: list[Any]) -> Any:
    return None


class Ranks:
    """All ranks make the same sequence of rounds, and each round has one outcome on all of them.

    A round's `call` says what the rank is doing, so that ranks that disagree get an error.
    """

    rank, size = 0, 1
    is_connected = True

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def exchange(
        self, call: str, message: Any = None, decide: Callable[[list[Any]], R] = no_result
    ) -> R:
        """Pass all ranks' messages to `decide` on rank 0. Return its result, or raise its error."""
        return decide([message])

    def lead(self, call: str, work: Callable[[], R]) -> R:
        """Like `exchange` with no messages, for work that may take longer than the timeout."""
        return work()

    def fail(self, error: Exception) -> None:
        """Make the next round raise this error on the other ranks, unless a round raised it."""

    def connect(self) -> None:
        """Join the other ranks, if this one is not connected."""

    def leave(self) -> None:
        """Disconnect, so that the other ranks get an error at once instead of waiting."""

    def require_connected(self) -> None:
        """Raise the error that ended the connection, if it has ended."""

    @contextmanager
    def sharing_errors(self, wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Tell the other ranks if the block raises. `wait` waits for this rank's earlier rounds."""
        try:
            yield
        except BaseException as error:
            if self.size > 1:
                wait()
                if isinstance(error, Exception):
                    self.fail(error)
                else:
                    self.leave()
            raise
