"""What casstore needs of a framework's arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from casstore._format.dtypes import TensorSpec
from casstore._repository.objects.sources import Source, Traits
from casstore._runtime.memory import DeviceSpan, Memory
from casstore.errors import UnsupportedValueError


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a loaded array goes. Made on the caller's thread, whose current stream it records."""

    adapter: "Adapter"
    gpu: int | None = None
    stream: Any = None
    elsewhere: Any = None
    """A device or sharding that only the framework can reach. The array passes the host."""

    def __call__(self) -> None:
        """Wait for the stream. As a span's `wait`, it is equal for all arrays of one stream."""
        with self.adapter.working(self):
            pass


@dataclass(slots=True)
class Target:
    """Memory to fill, and the array that it then makes."""

    memory: Memory | DeviceSpan | None
    """The memory, or None if another target fills it with the same content."""
    finish: Callable[[], Any]
    is_reserved: bool = False
    """Whether files may be mapped over the memory."""

    def upload(self, start: int, data: Memory) -> None:
        """Copy bytes to their place on the GPU, and check there what arrived."""
        from casstore._gpu.load import upload_checked

        assert isinstance(self.memory, DeviceSpan)
        upload_checked([(data, self.memory[start : start + data.size])])


class View(NamedTuple):
    """Where an array lies in some space of addresses, in bytes. No strides mean all of it."""

    space: object
    start: int
    strides: tuple[int, ...] | None


class Adapter(ABC):
    name: str

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def spec(self, array: Any) -> TensorSpec:
        """The array's spec, or `UnsupportedValueError` if it would not come back as it is."""

    @abstractmethod
    def source(self, array: Any) -> Source: ...

    @abstractmethod
    def placement(self, gpu: int | None) -> Placement: ...

    @abstractmethod
    def placement_of(self, array: Any) -> Placement: ...

    @abstractmethod
    def allocate(self, spec: TensorSpec, traits: Traits, placement: Placement) -> Target: ...

    def wrap(
        self, memory: Memory, spec: TensorSpec, traits: Traits, placement: Placement
    ) -> Target:
        """`allocate`, with the array in the given pages of the host."""
        raise NotImplementedError

    @abstractmethod
    def memory_of(self, array: Any, placement: Placement) -> Memory | DeviceSpan | None:
        """An array's own memory, if it is laid out as stored. Raises if it cannot be changed."""

    @abstractmethod
    def assign(self, array: Any, values: Any) -> None:
        """Copy `values`, a freshly loaded array, into `array`."""

    def working(self, placement: Placement) -> AbstractContextManager[None]:
        """Queue the block's work on the placement's stream, and wait for that at its end."""
        return nullcontext()

    def note_written(self, array: Any) -> None:  # noqa: B027 - most frameworks need not know
        """Tell the framework that the array's memory was changed behind its back."""

    def owner(self, array: Any) -> object:
        """What is unequal for arrays that share no memory, or None if that is not quick to tell."""
        return id(array)

    def view_of(self, array: Any) -> View | None:
        """Where the array lies. By default, it shares memory only with itself."""
        return View(id(array), 0, None)

    def share(self, arrays: list[Any], views: list[View], size: int) -> list[Any]:
        """Copy the arrays into views of one new piece of memory."""
        raise UnsupportedValueError(f"{self.name} cannot give overlapping views: leave out tied=")

    def alias(self, array: Any, traits: Traits) -> Any:
        """The same memory as an array with these traits."""
        return array
