"""The coordinator's part of a save: one manifest for what all ranks wrote."""

from collections import defaultdict
from dataclasses import fields

from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult

from casstore._arrays.base import Source
from casstore._arrays.sources import MemorySource
from casstore._engine import saving
from casstore._engine.parts import Parts
from casstore._engine.saving import Condition
from casstore._format import dtypes, limits, manifest
from casstore._format.dtypes import TensorSpec
from casstore._format.tree import Branch, Node, Tensor, tensors_in
from casstore._runtime.memory import Memory, as_memory
from casstore._runtime.threads import parallel_map
from casstore.errors import ConflictError, MismatchError, UnsupportedValueError
from casstore.integrations._dcp import layout, shards
from casstore.integrations._dcp.shards import Shard, Sharded


def commit(
    parts: Parts,
    name: str,
    metadata: Metadata,
    results: list[list[WriteResult]],
    condition: Condition,
) -> None:
    if added := vars(metadata).keys() - {field.name for field in fields(Metadata)}:
        raise UnsupportedValueError(
            f"the metadata's attribute {min(added)!r} would be lost: put it in planner_data"
        )
    small: dict[Tensor, Memory] = {}
    by_key: dict[str, list[WriteResult]] = defaultdict(list)
    for rank, of_rank in enumerate(results):
        for result in of_rank:
            written = result.storage_data
            if written.name != name:
                raise MismatchError(
                    f"rank {rank} saves as {written.name!r}, but the coordinator as {name!r}"
                )
            small.update((tensor, as_memory(data)) for tensor, data in written.small.items())
            by_key[result.index.fqn].append(result)
    nodes = {
        key: _node_of(key, described, by_key[key], small)
        for key, described in metadata.state_dict_metadata.items()
    }
    trees = layout.to_trees(nodes, metadata.planner_data)
    # A manifest that is too deep to read must not replace one that is not.
    limits.enforce("the depth of nesting", _depth_of(trees[0]), limits.NESTING)
    _publish(parts, name, trees, small, condition)


def _node_of(
    key: str, described: object, results: list[WriteResult], small: dict[Tensor, Memory]
) -> Node:
    if not results:
        raise MismatchError(f"no rank wrote {key!r}")
    first = results[0].storage_data.node
    if not isinstance(described, TensorStorageMetadata):
        return first  # type: ignore[no-any-return]
    spec = TensorSpec(first.spec.dtype, tuple(described.size))
    dtypes.enforce_limits(spec)
    origin = (0,) * len(spec.shape)
    # By offset, because a planner may let several ranks write one replica.
    found = {
        tuple(each.index.offset or origin): each.storage_data.node
        for each in results
        if each.size_in_bytes
    }
    return shards.join(key, Sharded(spec, [Shard(*each) for each in found.items()]), small)


def _depth_of(node: Node) -> int:
    if not isinstance(node, Branch):
        return 0
    return 1 + max(map(_depth_of, (node.extra, *node.children.values())))


def _publish(
    parts: Parts,
    name: str,
    trees: tuple[Node, Node],
    small: dict[Tensor, Memory],
    condition: Condition,
) -> None:
    tensors = [tensor for _, tensor in tensors_in(trees[0])]
    digests = list({chunk.digest for tensor in tensors for chunk in tensor.chunks})
    sources: dict[Tensor, Source] = {
        each: MemorySource(each.kind, each.spec, each.traits, small[each])
        for each in tensors
        if each in small
    }
    inline = saving.pack_small_tensors(sources)
    rest = {tensor: source for tensor, source in sources.items() if tensor.inline_at is None}
    with saving.writer_for(parts, rest) as writer, parts.holding_off_collection():
        _require_present(parts, name, digests)
        saving.store_chunks(parts, writer, rest)
        body = manifest.encode_body(*trees)
        saving.commit(parts, writer, name, body, inline.data, trees, condition)


def _require_present(parts: Parts, name: str, digests: list[str]) -> None:
    """A rank's pins end if it dies, and ranks may take different disks for one store."""
    chunks = parts.chunks

    def is_missing(digest: str) -> bool:
        likeliest_first = chunks.candidates(digest)[:: -1 if chunks.compress else 1]
        return all(parts.storage.size(at.path) is None for at in likeliest_first)

    if missing := sum(parallel_map(is_missing, digests, parts.io_width())):
        raise ConflictError(
            f"{name!r} is not saved, because the coordinator cannot find {missing} of its chunks: "
            "the ranks do not share one store, or gc ran offline or after a rank died"
        )
