"""Decides which elements a rank reads in each step of an epoch.

Users resume runs from a seed and a position, so no release may change any of these orders.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from casstore._core import Pack
from casstore.datasets._errors import whole_number
from casstore.datasets._view import View

LANES = 32
# A turn's lane is its number with the bits reversed, so consecutive turns use distant lanes.
_LANE_OF_TURN = np.array([int(f"{turn:05b}"[::-1], 2) for turn in range(LANES)])

_Indexes = NDArray[np.intp]
_Numbers = NDArray[np.unsignedinteger[Any]]


class PackMap(Protocol):
    """What an order needs to know about a dataset."""

    length: int
    complete: bool

    def pack_numbers(self, limit: int) -> tuple[list[Pack], _Numbers]:
        """Return the packs of the first `limit` elements, and the number of each one's pack."""


def _permutation(length: int, key: bytes) -> _Indexes:
    """Shuffle by sorting BLAKE3's output, because NumPy's shuffles may change between versions."""
    stream = blake3(key).digest(8 * length)
    low_bits = np.uint64((1 << length.bit_length()) - 1)
    keys: NDArray[np.uint64] = np.frombuffer(stream, "<u8") & ~low_bits
    keys |= np.arange(length, dtype=np.uint64)  # the index in the low bits also breaks ties
    keys.sort()
    return (keys & low_bits).astype(np.intp)


@dataclass
class EpochPlan:
    """The validated arguments of `Dataset.batches` that decide the order."""

    size: int
    shuffle: bool | Literal["packs"]
    seed: int
    epoch: int
    start: int
    limit: int | None
    rank: int
    world_size: int
    drop_last: bool

    def __post_init__(self) -> None:
        if isinstance(self.shuffle, str) and self.shuffle != "packs":
            raise ValueError(f"shuffle must be True, False or 'packs', not {self.shuffle!r}")
        self.size = whole_number("size", self.size, least=1)
        self.world_size = whole_number("world_size", self.world_size, least=1)
        self.rank = whole_number("rank", self.rank, below=self.world_size)
        self.start = whole_number("start", self.start)
        self.seed, self.epoch = whole_number("seed", self.seed), whole_number("epoch", self.epoch)
        self.limit = None if self.limit is None else whole_number("limit", self.limit)

    @property
    def key(self) -> bytes:
        return b"%d/%d" % (self.seed, self.epoch)

    def check_start(self, length: int) -> None:
        """Refuse a `start` that no run can have reached. A last step may overshoot the end."""
        if self.start >= length + max(length, self.size * self.world_size):
            raise ValueError(
                f"start={self.start} is far past the end of an epoch of {length} elements: "
                "pass the number of elements consumed in this epoch, not in the whole run"
            )

    def steps(self, length: int) -> int:
        steps, rest = divmod(max(0, length - self.start), self.size * self.world_size)
        return steps + (rest > 0 and not self.drop_last)

    def order(self, view: PackMap, length: int) -> "Order":
        if self.shuffle == "packs":
            return _PackShuffle(self, view, length)
        return (_Shuffle if self.shuffle else _InOrder)(self, view, length)


class Visit(NamedTuple):
    """The first and last step in which a rank reads a pack, and how many elements it reads."""

    first: int
    last: int
    elements: int
    pack: Pack


class Order:
    """A sequence of all indexes, of which each step takes the next block.

    The sequence does not depend on the batch size or the number of ranks. The elements consumed so
    far are always a prefix of it, so a run can resume with another size or number of ranks.
    """

    _sequence: Any  # a range or an array

    def __init__(self, plan: EpochPlan, view: PackMap, length: int) -> None:
        self.view, self.steps = view, plan.steps(length)
        self._plan, self._length, self._block_size = plan, length, plan.size * plan.world_size

    def indexes(self, step: int) -> list[int]:
        """Return this rank's indexes in one step."""
        offset = self._plan.start + step * self._block_size
        block = self._sequence[offset : offset + self._block_size]
        own: list[int] = np.asarray(block[self._own_positions(offset, len(block))]).tolist()
        # In the last step, a rank with no element of its own repeats one of another rank.
        return own or [int(block[self._plan.rank % len(block)])]

    def visits(self) -> list[Visit]:
        """Return this rank's visits to packs, or [] if this order jumps between all packs."""
        return []

    def _visits_to(self, packs: list[Pack], pack_of: _Numbers) -> list[Visit]:
        """Return the visits, given the number in `packs` of each index's pack."""
        if (full := self.steps - 1) < 0:
            return []
        start, size, block_size = self._plan.start, self._plan.size, self._block_size
        blocks = np.asarray(self._sequence[start : start + full * block_size], np.intp).reshape(
            full, block_size
        )
        pack_numbers = np.empty((full, size), pack_of.dtype)
        for step in range(min(full, LANES)):  # the positions repeat every LANES steps
            positions = self._own_positions(start + step * block_size, block_size)
            pack_numbers[step::LANES] = pack_of[blocks[step::LANES, positions]]
        read = np.append(pack_numbers, pack_of[self.indexes(full)])
        numbers, firsts, counts = np.unique(read, return_index=True, return_counts=True)
        lasts = len(read) - 1 - np.unique(read[::-1], return_index=True)[1]
        columns = (column.tolist() for column in (firsts // size, lasts // size, counts, numbers))
        return [Visit._make((*row, packs[pack])) for *row, pack in zip(*columns, strict=True)]

    def _own_positions(self, offset: int, count: int) -> slice | _Indexes:
        """Return this rank's positions in the block of `count` indexes that starts at `offset`."""
        return slice(self._plan.rank, None, self._plan.world_size)


class _Shuffle(Order):
    def __init__(self, plan: EpochPlan, view: PackMap, length: int) -> None:
        super().__init__(plan, view, length)
        self._sequence = _permutation(length, plan.key)


class _InOrder(Order):
    def __init__(self, plan: EpochPlan, view: PackMap, length: int) -> None:
        super().__init__(plan, view, length)
        self._sequence = range(length)

    def visits(self) -> list[Visit]:
        if not isinstance(self.view, View):
            return self._visits_to(*self.view.pack_numbers(self._length))
        start, visits = self._plan.start, []  # a stored dataset needs no array of all indexes
        stop = min(self._length, start + self.steps * self._block_size)
        own = range(start + self._plan.rank, stop, self._plan.world_size)
        for pack, ranges in self.view.packs(stop):
            if read := list(filter(None, (_intersection(indexes, own) for indexes in ranges))):
                first = (read[0][0] - start) // self._block_size
                last = (read[-1][-1] - start) // self._block_size
                visits.append(Visit(first, last, sum(map(len, read)), pack))
        return visits


def _intersection(one: range, other: range) -> range:
    divisor = math.gcd(one.step, other.step)
    apart, rest = divmod(other.start - one.start, divisor)
    if rest:
        return range(0)
    period = other.step // divisor
    aligned = one[apart * pow(one.step // divisor, -1, period) % period :: period]
    return aligned[bisect_left(aligned, other.start) : bisect_left(aligned, other.stop)]


class _PackShuffle(Order):
    """Shuffles the packs and the elements within each, and then mixes `LANES` packs at a time.

    The shuffled packs are concatenated and cut into `LANES` lanes, which supply one element each in
    turn. From each block, a rank takes the elements of its own lanes. So it reads few packs at a
    time, and different ranks read different packs.
    """

    def __init__(self, plan: EpochPlan, view: PackMap, length: int) -> None:
        super().__init__(plan, view, length)
        packs, pack_of = view.pack_numbers(length)
        shuffled = _permutation(len(packs), plan.key + b"/packs")
        self._packs = [packs[number] for number in shuffled.tolist()]
        self._pack_of = np.argsort(shuffled).astype(pack_of.dtype)[pack_of]
        self._sequence = _permutation(length, plan.key)
        by_pack = self._sequence[np.argsort(self._pack_of[self._sequence], kind="stable")]
        for lane, turn in enumerate(np.argsort(_LANE_OF_TURN).tolist()):
            part, by_pack = np.split(by_pack, [len(self._sequence[turn::LANES])])
            # Odd lanes run backwards, so two lanes that share a pack read it at the same time.
            self._sequence[turn::LANES] = part[::-1] if lane % 2 else part

    def _own_positions(self, offset: int, count: int) -> _Indexes:
        rank, ranks = self._plan.rank, self._plan.world_size
        if ranks == 1:
            return np.arange(count)
        lanes = _LANE_OF_TURN[np.arange(offset, offset + count) % LANES]
        counts = np.bincount(lanes * ranks // LANES, minlength=ranks)
        if counts.max() - counts.min() > 1:  # whole lanes would give the ranks unequal shares
            counts = np.diff(np.arange(ranks + 1) * count // ranks)
        return np.sort(np.argsort(lanes, kind="stable")[counts[:rank].sum() :][: counts[rank]])

    def visits(self) -> list[Visit]:
        return self._visits_to(self._packs, self._pack_of)
