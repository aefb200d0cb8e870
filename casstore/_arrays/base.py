"""What the engine needs of a framework's arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from casstore._format.dtypes import TensorSpec
from casstore._runtime.memory import Memory

Traits = dict[str, Any]


@dataclass(frozen=True, slots=True)
class DeviceSpan:
    """Contiguous GPU memory."""

    device: int
    address: int
    size: int
    owner: object
    wait: Callable[[], object]
    """Waits for the stream that writes to, or last used, this memory."""

    def __getitem__(self, bounds: slice) -> "DeviceSpan":
        start, stop, _ = bounds.indices(self.size)
        return DeviceSpan(self.device, self.address + start, stop - start, self.owner, self.wait)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 3,
        }


class Source(ABC):
    """Content to be saved, as little-endian bytes in C order. Any thread may read any range."""

    def __init__(self, kind: str, spec: TensorSpec, traits: Traits | None = None) -> None:
        self.kind = kind
        self.spec = spec
        self.traits = traits or {}

    @abstractmethod
    def read_into(self, out: Memory, start: int) -> None:
        """Copy whole elements, from byte `start` on."""


class DeviceSource(Source):
    """Content on a GPU."""

    device: int

    @abstractmethod
    def spans(self, start: int, stop: int) -> list[DeviceSpan]:
        """The pieces that make up this range of bytes."""


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a loaded array goes. Made on the caller's thread, whose current stream it records."""

    adapter: "Adapter"
    gpu: int | None = None
    stream: Any = None
    elsewhere: Any = None
    """A device or sharding that only the framework can reach. The array passes the host."""


@dataclass(frozen=True, slots=True)
class Target:
    """Memory to fill, and the array that it then makes."""

    memory: Memory | DeviceSpan | None
    """None if another target fills the same memory with the same content."""
    finish: Callable[[], Any]


class Adapter(ABC):
    name: str

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def spec(self, array: Any) -> TensorSpec:
        """Raises `UnsupportedValueError` for an array that would not come back as it is."""

    @abstractmethod
    def source(self, array: Any) -> Source: ...

    @abstractmethod
    def placement(self, gpu: int | None) -> Placement: ...

    @abstractmethod
    def placement_of(self, array: Any) -> Placement: ...

    @abstractmethod
    def allocate(self, spec: TensorSpec, traits: Traits, placement: Placement) -> Target: ...

    @abstractmethod
    def memory_of(self, array: Any, placement: Placement) -> Memory | DeviceSpan | None:
        """An array's own memory, if it is laid out as stored. Raises if it cannot be changed."""

    @abstractmethod
    def assign(self, array: Any, values: Any, placement: Placement) -> None:
        """Copy `values`, a freshly loaded array, into `array`."""

    def note_written(self, array: Any) -> None:  # noqa: B027 - most frameworks need not know
        """The array's memory was changed behind the framework's back."""
