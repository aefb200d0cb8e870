"""Lets the processes that hold parts of one model succeed or fail together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from casstore.errors import CasStoreError

R = TypeVar("R")


class Workers:
    """The processes in a grid, whose axes are the process `groups`. All make the same calls."""

    def __init__(self, *groups: Any) -> None:
        self._groups = [group for group in groups if dist.get_world_size(group) > 1]
        self.rank, self.count = 0, 1
        for group in self._groups:
            self.rank += self.count * dist.get_rank(group)
            self.count *= dist.get_world_size(group)

    def run(self, work: Callable[[], R]) -> list[R]:
        """Call `work`, and return each worker's result by rank. If any call raises, all raise."""
        try:
            result = work()
        except Exception as error:
            self._gather((f"{type(error).__name__}: {error}", None))
            raise
        outcomes = self._gather((None, result))
        for rank, (failure, _) in enumerate(outcomes):
            if failure is not None:
                raise CasStoreError(f"worker {rank} failed with {failure}")
        return [result for _, result in outcomes]

    def _gather(self, item: Any) -> list[Any]:
        items = [item]
        for group in self._groups:
            rows: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(rows, items, group)
            items = [each for row in rows for each in row]
        return items
