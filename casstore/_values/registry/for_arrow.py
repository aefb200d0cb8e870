"""Codecs for Arrow's tables and arrays, which are stored in Arrow's own streaming format."""

from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped,unused-ignore]

from casstore._runtime.memory import Memory
from casstore._values.registry.base import Codec
from casstore.errors import UnsupportedValueError

_COLUMN = "values"


def _encode(table: Any) -> Memory:
    sink = pa.BufferOutputStream()
    try:
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write(table)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UnsupportedValueError(f"Arrow cannot serialise it: {error}") from None
    return np.frombuffer(sink.getvalue(), np.uint8)


def _decode_table(data: Memory) -> Any:
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    table.validate(full=True)  # Arrow would follow a bad offset out of its buffer
    return table


def _decode_batch(data: Memory) -> Any:
    batch = pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch()
    batch.validate(full=True)
    return batch


_TABLE = Codec("casstore.pyarrow.Table", pa.Table, _encode, _decode_table)
_BATCH = Codec("casstore.pyarrow.RecordBatch", pa.RecordBatch, _encode, _decode_batch)
_CHUNKED = Codec(
    "casstore.pyarrow.ChunkedArray",
    pa.ChunkedArray,
    lambda array: _encode(pa.table({_COLUMN: array})),
    lambda data: _decode_table(data)[_COLUMN],
)
_ARRAY = Codec(
    "casstore.pyarrow.Array",
    pa.Array,
    lambda array: _encode(pa.record_batch({_COLUMN: array})),
    lambda data: _decode_batch(data)[_COLUMN],
)

CODECS = {codec.name: codec for codec in (_TABLE, _BATCH, _CHUNKED, _ARRAY)}


def codec_of(value: Any) -> Codec | None:
    return next((codec for codec in CODECS.values() if isinstance(value, codec.cls)), None)
