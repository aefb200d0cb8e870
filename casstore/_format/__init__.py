"""The on-disk format: bytes in, bytes out, no I/O."""
