"""Loads values: reads their manifests, allocates their arrays, and fills all in one batch."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import compress
from typing import Any

from casstore._engine.jobs import Destination
from casstore._format.chunks import Chunk
from casstore._format.names import check_name
from casstore._format.slices import Piece, Selection, plan
from casstore._format.tree import Key, Node, Tensor, path_of
from casstore._repository.objects.base import Objects
from casstore._repository.objects.reading import ChunkReader
from casstore._repository.objects.sources import MemorySource
from casstore._repository.repository import Repository
from casstore._repository.snapshot import ReplacedError, Snapshot
from casstore._runtime.buffers import BUFFER_BYTES
from casstore._runtime.memory import DeviceSpan, Memory
from casstore._runtime.operations import count_bytes
from casstore._runtime.progress import advance
from casstore._values.adapters import allocate_on_host
from casstore._values.inline import InlineValue
from casstore._values.tree.flattening import Flattened
from casstore._values.tree.rebuilding import Assembly
from casstore._values.tree.requests import Request
from casstore._values.tree.selecting import SelectedParts
from casstore._values.tree.targets import make_targets, placements_of_objects
from casstore.errors import ConflictError, CorruptError


def load_many(repository: Repository, names: Sequence[str], request: Request) -> list[Any]:
    def use(snapshots: list[Snapshot]) -> list[Any]:
        if request.is_plain and (values := _load_inline(snapshots)) is not None:
            return values
        loads = [_Load(each, each.manifest.value, request) for each in snapshots]
        _fill(repository.chunks, loads, request)
        return [load.finish() for load in loads]

    return repository.read_many([check_name(name) for name in names], use)


def _load_inline(snapshots: list[Snapshot]) -> list[Any] | None:
    """Return the values if all are plain data and inline NumPy arrays, or else None."""
    pairs = []
    for snapshot in snapshots:
        if (parsed := InlineValue.of(snapshot.manifest)) is None or parsed.may_block:
            return None
        pairs.append((parsed, snapshot.read_inline().data))
    count_bytes(sum(parsed.nbytes for parsed, _ in pairs))
    return [parsed.build(inline) for parsed, inline in pairs]


def load_tree(snapshot: Snapshot, root: Node, request: Request) -> Any:
    """Load a tree that is made of a snapshot's tensors, whatever its name holds by now."""
    load = _Load(snapshot, root, request)
    try:
        _fill(snapshot.chunks, [load], request)
    except CorruptError as error:
        if isinstance(explained := snapshot.explain(error), ReplacedError):
            raise ConflictError(*explained.args) from None  # the caller cannot retry with this tree
        raise explained or error from None
    return load.finish()


def part_at(value: Any, key: Key) -> Any:
    for segment in path_of(key):
        value = value[segment]
    return value


class _Load:
    """The load of one value: its targets, and the pieces that fill them."""

    def __init__(self, snapshot: Snapshot, root: Node, request: Request) -> None:
        snapshot.require_version(request.if_version)
        selected, inline = SelectedParts(snapshot.name, root, request), snapshot.read_inline()
        self._assembly = Assembly(root, request.template, selected, request.argument)
        targets = make_targets(self._assembly.tensors, selected, request)
        self._finishers = {tensor: target.finish for tensor, target in targets.items()}
        self._request = request
        self.reads: list[tuple[Piece, Any]] = []
        self.mapped: list[tuple[Piece, Any]] = []
        self._snapshot = snapshot
        self._sharded: list[tuple[Tensor, Selection, Memory | DeviceSpan]] = []
        for tensor, target in targets.items():
            if (memory := target.memory) is not None and tensor.shards:
                selection = selected.slices.get(tensor) or Selection(tensor.spec.shape, ...)
                self._sharded.append((tensor, selection, memory))
            elif memory is not None:
                reads = self.mapped if target.is_reserved else self.reads
                for piece in plan(tensor, inline, selected.slices.get(tensor)):
                    reads.append((piece, memory[piece.offset : piece.offset + piece.size]))

    def gather_shards(self) -> None:
        """Fill the targets of the tensors that are stored in shards. The host joins those."""
        for tensor, selection, memory in self._sharded:
            count_bytes(memory.size)
            if not isinstance(memory, DeviceSpan):
                self._snapshot.gather(tensor, selection, memory)
                continue
            from casstore._gpu.load import upload_checked

            start = 0
            for read in self._snapshot.stream(tensor, selection):
                upload_checked([(band := read(), memory[start : start + band.size])])
                start += band.size

    def finish(self) -> Any:
        count_bytes(sum(piece.size for piece, _ in (*self.reads, *self.mapped)))
        self.reads.clear()  # without these views, `bytes` values need no copy
        return _build(self._assembly, self._finishers, self._request)


def _build(assembly: Assembly, finishers: dict[Tensor, Any], request: Request) -> Any:
    """Build the value from its filled targets. Building an object may queue work on a GPU."""
    if not request.uses_gpu:
        return assembly.build(lambda tensor: finishers.pop(tensor)())
    with ExitStack() as stack:
        for placement in placements_of_objects(assembly.tensors, request):
            stack.enter_context(placement.adapter.on_stream(placement))
        return assembly.build(lambda tensor: finishers.pop(tensor)())


def _fill(chunks: Objects, loads: list[_Load], request: Request) -> None:
    on_host: list[tuple[Piece, Memory]] = []
    by_gpu: dict[int, list[tuple[Piece, DeviceSpan]]] = defaultdict(list)
    for piece, memory in (read for load in loads for read in load.reads):
        if isinstance(memory, DeviceSpan):
            by_gpu[memory.device].append((piece, memory))
        else:
            on_host.append((piece, memory))
    reader = ChunkReader(chunks)
    if request.incremental:
        on_host = _catch_up(reader, on_host)
    reader.fill(on_host, Destination.EXISTING if request.in_place else Destination.FRESH)
    reader.fill([read for load in loads for read in load.mapped], Destination.RESERVED)
    for reads in by_gpu.values():
        from casstore._gpu.load import fill_on_gpu

        fill_on_gpu(chunks, reads, incremental=request.incremental)
    for load in loads:
        load.gather_shards()


def _catch_up(reader: ChunkReader, reads: list[tuple[Piece, Memory]]) -> list[tuple[Piece, Memory]]:
    """Patch the memory that holds earlier versions. Return the reads that are still to be done."""
    held = {
        number: (piece.content, out)
        for number, (piece, out) in enumerate(reads)
        if isinstance(piece.content, Chunk) and piece.is_whole
    }
    current = set(compress(held, reader.catch_up(list(held.values()))))
    advance(sum(reads[number][0].size for number in current))
    return [read for number, read in enumerate(reads) if number not in current]


def to_device(value: Any, request: Request) -> Any:
    """Upload a tree's arrays together, and verify what arrived."""
    from casstore._gpu.load import upload_checked

    flattened = Flattened.of(value, root="batch", ties=False)
    root = flattened.value
    template = request.template_of(value)  # keeps the types of a collate function's records
    assembly = Assembly(root, template, SelectedParts("batch", root, request), "like")
    finishers: dict[Tensor, Any] = {}
    uploads = []
    for tensor, source in flattened.sources.items():
        content = (source if isinstance(source, MemorySource) else source.copy()).memory
        if not tensor.is_array:
            finishers[tensor] = content.tobytes
            continue
        if assembly.stays_on_host(tensor):
            memory, finishers[tensor] = allocate_on_host(tensor.kind, tensor.spec, tensor.traits)
            memory[:] = content
            continue
        target = request.allocate(tensor.kind, tensor.spec, tensor.traits)
        assert isinstance(target.memory, DeviceSpan)
        finishers[tensor] = target.finish
        for start in range(0, content.size, BUFFER_BYTES):
            piece = slice(start, start + BUFFER_BYTES)
            uploads.append((content[piece], target.memory[piece]))
    if uploads:
        upload_checked(uploads)
    return _build(assembly, finishers, request)
