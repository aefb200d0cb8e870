"""Parses the header of a safetensors file, which says where each tensor is in the file."""

import json
from typing import Any

from casstore._format.dtypes import TensorSpec, check_spec
from casstore._format.tree import Node, Tensor
from casstore.errors import FormatError, LimitError, MismatchError

METADATA = "__metadata__"
PACKED_FLOAT4 = "float4_e2m1fn_x2"  # a header's shape counts 4-bit values, and torch's pairs
DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": PACKED_FLOAT4,
}


def parse_json(text: bytes, label: str) -> Any:
    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return mapping

    try:
        return json.loads(text, object_pairs_hook=reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{label} is not valid JSON: {error}") from None


def parse_header(text: bytes, label: str) -> tuple[dict[str, tuple[int, TensorSpec]], Any]:
    """Return each tensor's offset and spec by key, and the header's metadata."""
    if not isinstance(header := parse_json(text, f"the header of {label}"), dict):
        raise FormatError(f"the header of {label} is not a JSON object")
    meta = header.pop(METADATA, None)
    layout = {key: _parse_entry(label, key, entry) for key, entry in header.items()}
    end = 0
    extents = [(start, spec.nbytes, key) for key, (start, spec) in layout.items()]
    for start, size, key in sorted(extents):
        if start != end:
            raise FormatError(f"in {label}, {key!r} overlaps another tensor or follows a gap")
        end += size
    return layout, meta


def _parse_entry(label: str, key: str, entry: Any) -> tuple[int, TensorSpec]:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
            if code not in DTYPES:
                raise FormatError(f"in {label}, {key!r} has the unsupported dtype {code!r}")
            if all(type(n) is int and n >= 0 for n in shape):
                if DTYPES[code] == PACKED_FLOAT4:
                    if not shape or shape[-1] % 2:
                        raise FormatError(f"in {label}, the rows of {key!r} end within a byte")
                    shape = [*shape[:-1], shape[-1] // 2]
                try:
                    check_spec(spec := TensorSpec(DTYPES[code], tuple(shape)))
                except LimitError as error:
                    raise LimitError(f"cannot import {key!r} of {label}: {error}") from None
                if stop - start == spec.nbytes:
                    return start, spec
    raise FormatError(f"in {label}, the dtype, shape and offsets of {key!r} are inconsistent")


def tensors_in_file_order(header: bytes, stored: dict[Any, Node], label: str) -> list[Tensor]:
    """Return the stored tensors in the header's order. Raise if they differ from the header."""
    layout, _ = parse_header(header[8:], label)
    tensors = {key: node for key, node in stored.items() if isinstance(node, Tensor)}
    for key in layout.keys() | stored.keys():
        if key not in layout or key not in tensors or tensors[key].spec != layout[key][1]:
            raise MismatchError(f"{label} no longer fits its header: {key!r} has changed")
    return [tensors[key] for key in sorted(layout, key=lambda key: layout[key][0])]
