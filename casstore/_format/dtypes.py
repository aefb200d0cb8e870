"""Element types, by the names that manifests use."""

import math
from dataclasses import dataclass

from casstore._format import limits

SUB_BYTE = ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "int2", "int4", "uint2", "uint4")
"""Types narrower than a byte. Each element is stored in the low bits of its own byte."""

ITEM_BYTES = {
    "bool": 1,
    **{f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
    **{f"complex{bits}": bits // 8 for bits in (32, 64, 128)},
    "bfloat16": 2,
    "float8_e3m4": 1,
    "float8_e4m3": 1,
    "float8_e4m3b11fnuz": 1,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
    **dict.fromkeys(SUB_BYTE, 1),
    **dict.fromkeys(("float4_e2m1fn_x2", "bits1x8", "bits2x4", "bits4x2", "bits8"), 1),
    "bits16": 2,
}


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """The element type, such as `"float32"`, and the shape of a tensor."""

    dtype: str
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))

    @property
    def nbytes(self) -> int:
        return ITEM_BYTES[self.dtype] * math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def check_spec(spec: TensorSpec) -> None:
    """Raise `LimitError` if a tensor has too many dimensions or is too large."""
    limits.enforce("the number of dimensions", len(spec.shape), limits.DIMENSIONS)
    # Ignore zeros, because NumPy rejects even an empty array if its other dimensions are too large.
    extent = ITEM_BYTES[spec.dtype] * math.prod(filter(None, spec.shape))
    limits.enforce("the size of the tensor in bytes", extent, limits.DECODED_BYTES)


def plane_width(dtype: str) -> int:
    """Return the bytes per number, for splitting into planes. A complex element is two numbers."""
    return ITEM_BYTES[dtype] // (2 if dtype.startswith("complex") else 1)
