"""The interface that casstore needs from an array framework."""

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
    """The framework and device that a loaded array goes to.

    It is created on the caller's thread, because it records that thread's current GPU stream.
    """

    adapter: "Adapter"
    gpu: int | None = None
    stream: Any = None
    other_device: Any = None
    """A device or sharding that only the framework can write to, by copying from the host."""

    def __call__(self) -> None:
        """Wait for the stream.

        A placement serves as `DeviceSpan.wait`. Unlike a closure, it compares equal for all arrays
        on one stream, so that the stream is waited for only once.
        """
        with self.adapter.on_stream(self):
            pass


@dataclass(slots=True)
class Target:
    """Memory that a load fills, and a function that returns the array afterwards."""

    memory: Memory | DeviceSpan | None
    """The memory, or None if another target fills it with the same content."""
    finish: Callable[[], Any]
    is_reserved: bool = False
    """Whether files may be mapped over the memory."""

    def upload(self, start: int, data: Memory) -> None:
        """Copy `data` to offset `start` of the GPU memory, and verify the copy on the GPU."""
        from casstore._gpu.load import upload_checked

        assert isinstance(self.memory, DeviceSpan)
        upload_checked([(data, self.memory[start : start + data.size])])


class Layout(NamedTuple):
    """The address and strides of an array, in bytes.

    Addresses are comparable only within one `space`, such as a device. If `strides` is None, the
    array fills a space of its own.
    """

    space: object
    start: int
    strides: tuple[int, ...] | None


class Adapter(ABC):
    name: str

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def spec(self, array: Any) -> TensorSpec:
        """Return the array's spec. Raise `UnsupportedValueError` if a load could not restore it."""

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
        """Like `allocate`, but create the array on top of the given host memory."""
        raise NotImplementedError

    @abstractmethod
    def memory_of(self, array: Any, placement: Placement) -> Memory | DeviceSpan | None:
        """Return the array's memory, or None if its layout differs from the stored layout.

        Raise `MismatchError` if the array cannot be modified in place.
        """

    def assign(self, array: Any, values: Any) -> None:
        """Copy `values`, a freshly loaded array, into an array that `memory_of` has accepted."""
        raise NotImplementedError

    def on_stream(self, placement: Placement) -> AbstractContextManager[None]:
        """Run the block's GPU work on the placement's stream, and wait for it at the end."""
        return nullcontext()

    def mark_modified(self, array: Any) -> None:  # noqa: B027 - only torch needs to know
        """Tell the framework that casstore has written directly to the array's memory."""

    def owner(self, array: Any) -> object:
        """Return an id of the array's allocation, or None if there is no quick way to tell.

        Arrays with different ids share no memory.
        """
        return id(array)

    def layout_of(self, array: Any) -> Layout:
        """Return the array's layout. By default, an array shares memory only with itself."""
        return Layout(id(array), 0, None)

    def share(self, arrays: list[Any], layouts: list[Layout], size: int) -> list[Any]:
        """Copy the arrays into views, with these layouts, of one new allocation of `size` bytes."""
        raise UnsupportedValueError(
            f"{self.name} cannot restore these overlapping views: load without tied=True"
        )

    def alias(self, array: Any, traits: Traits) -> Any:
        """Return an array that shares the memory of `array`, and has these traits."""
        return array
