"""The interface between the core and the layers, such as datasets, caches and the server.

A layer may use the public API and the names below, and nothing else of the core. `Repository` is
the entry point: `Repository.of(store)` returns the one behind a `Store` or an `AsyncStore`.
"""

from casstore._backends.base import KEY_BYTES, InMemory
from casstore._backends.opening import resolve_location
from casstore._engine import engine
from casstore._engine.jobs import PackFile, Stack
from casstore._format import limits, manifest, names, tree
from casstore._format.checksums import CHECKSUM_BYTES, running_checksum
from casstore._format.chunks import Chunk
from casstore._format.datasets import (
    CODE,
    MAX_SHARDS,
    Generation,
    JobNode,
    Listing,
    Pack,
    Page,
    Shard,
    decode_job_node,
    decode_packs,
    encode_job_node,
    encode_page,
    encode_segment,
    encode_shard,
    has_jobs,
    is_named,
)
from casstore._format.digests import parse_digest
from casstore._format.dtypes import ITEM_BYTES, TensorSpec, check_spec
from casstore._format.manifest import Manifest, parsing
from casstore._format.names import check_name
from casstore._format.packs import (
    ENTRY,
    Column,
    Key,
    Span,
    decode_directory,
    decode_index,
    encode_pack,
    layout_numbers,
    short_hash,
)
from casstore._format.slices import Selection, boxes, plan
from casstore._format.tiling import Shape, tiles
from casstore._format.tree import (
    BYTES,
    SHARDED,
    Branch,
    Node,
    Path,
    Tensor,
    arrays_in,
    as_one_tensor,
    format_path,
    key_of,
    node_at,
    path_of,
    shard_record,
    shards_in,
    tensors_in,
)
from casstore._gpu.devices import DeviceSource, cupy_runs_on
from casstore._repository.committing import Dependencies
from casstore._repository.gc.lists import GarbageList, GarbageLists
from casstore._repository.gc.scoped import Pause, ScopedCollection, count_names
from casstore._repository.generations import Generations
from casstore._repository.listing import children_of, names_below
from casstore._repository.manifests import ManifestFile
from casstore._repository.objects.base import Objects
from casstore._repository.objects.content import Content
from casstore._repository.objects.patching import Base
from casstore._repository.objects.reading import ChunkReader
from casstore._repository.objects.sources import FileSource, MemorySource, Source, Traits
from casstore._repository.ordering import Ticket
from casstore._repository.pending import PendingChunks
from casstore._repository.reports.usage import Usage
from casstore._repository.repository import Repository
from casstore._repository.snapshot import ReplacedError, Snapshot
from casstore._repository.transaction import Transaction
from casstore._runtime.buffers import BUFFER_BYTES, scratch
from casstore._runtime.cancellation import Backoff, check_cancelled
from casstore._runtime.files import Descriptor, File, read_exactly, write_all
from casstore._runtime.jobs import AsyncRunner, Job, let_others_run, shielded
from casstore._runtime.locks import Lock
from casstore._runtime.memory import Memory, as_memory
from casstore._runtime.output import replacing
from casstore._runtime.page_cache import cached_bytes, evict
from casstore._runtime.process import PerProcess, describe_cpu, descriptor_share
from casstore._runtime.progress import begin_stage, showing_progress
from casstore._runtime.threads import cpu_concurrency, parallel_map
from casstore._runtime.versions import require_version
from casstore._values.adapters import allocate_on_host, imported_adapters, source_of
from casstore._values.adapters.for_numpy import dtype_name, numpy_dtype
from casstore._values.adapters.sources import flat_bytes
from casstore._values.comparing import are_same, compare
from casstore._values.copies import new_block
from casstore._values.diagnosis import diagnose
from casstore._values.file_content import (
    FORMAT,
    HEADER,
    FileContent,
    is_bytes,
    parts_of_file,
    path_in_folder,
)
from casstore._values.info import describe
from casstore._values.inline import InlineValue
from casstore._values.loading import load_many, load_tree, to_device
from casstore._values.registry import codec_of, is_record_class
from casstore._values.registry.base import name_of
from casstore._values.safetensors import DTYPES, METADATA, PACKED_FLOAT4, parse_header, parse_json
from casstore._values.saving import Save, fill_inline, place_inline, save
from casstore._values.tree.containers import (
    classes_in,
    codec_for,
    fallback_classes,
    keeps_frameworks,
    make_container,
)
from casstore._values.tree.extent import SizeGuard
from casstore._values.tree.flattening import PLAIN_TYPES, Flattened
from casstore._values.tree.rebuilding import rebuild
from casstore._values.tree.requests import Request
from casstore._values.uploading import FileUpload
