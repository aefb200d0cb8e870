"""casstore's errors. Each also subclasses the built-in error that a caller would expect."""

__all__ = [
    "CasStoreError",
    "ConflictError",
    "CorruptError",
    "DeviceError",
    "FormatError",
    "LimitError",
    "MismatchError",
    "NotFoundError",
    "ReadOnlyError",
    "UnsupportedValueError",
]


class CasStoreError(Exception):
    """The base class of casstore's errors. Failures of the disk or network are `OSError`."""


class NotFoundError(CasStoreError, KeyError):
    """There is no such store, name, key or blob."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the message in quotes


class UnsupportedValueError(CasStoreError, TypeError):
    """A value cannot be saved, or cannot be loaded in the requested form, without loss."""


class MismatchError(CasStoreError, ValueError):
    """The data does not match `into=`, `like=` or `expected_digest=`."""


class ConflictError(CasStoreError, RuntimeError):
    """An operation's condition does not hold, or other users of the store prevent the operation."""


class CorruptError(CasStoreError, ValueError):
    """Stored bytes are missing, or differ from those that were written.

    `name` is the affected value, `path` is the file below the store's root, and `digest` is the
    chunk or blob. Each is None if it is not known.
    """

    name: str | None = None
    path: str | None = None
    digest: str | None = None


class FormatError(CasStoreError, ValueError):
    """A store or file is in a format that this version cannot read."""


class LimitError(CasStoreError, ValueError):
    """Something is larger, longer or deeper than a stated limit."""


class DeviceError(CasStoreError, RuntimeError):
    """A GPU is absent, unusable or out of memory."""


class ReadOnlyError(CasStoreError, PermissionError):
    """A write was attempted on a store that was opened with `read_only=True`."""
