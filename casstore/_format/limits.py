"""The format's limits. Writers and readers apply the same ones."""

from casstore.errors import LimitError

NAME_BYTES = 4096
NESTING = 100
DIMENSIONS = 32
MANIFEST_HEAD_BYTES = 256 << 20
MANIFEST_INLINE_BYTES = 1 << 40
CHUNK_BYTES = 64 << 20
DECODED_BYTES = 1 << 40
"""The largest uncompressed size of one tensor or blob."""


def enforce(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise LimitError(f"{what} is {amount:,}, and the limit is {limit:,}")
