"""`casstore.json`, which marks a location as a store and records its format."""

import json

from casstore.errors import CorruptError, FormatError

FORMAT = 2
PATH = "casstore.json"
CONTENT = json.dumps({"format": FORMAT}).encode() + b"\n"


def check_format(version: int, what: str, newest: int = FORMAT) -> None:
    if version > newest:
        raise FormatError(
            f"{what} has format {version}, and this casstore reads formats up to {newest}: "
            "upgrade casstore"
        )


def check_marker(content: bytes, location: str) -> int:
    """Return the store's format. Raise if the marker is damaged or the format is too new."""
    try:
        version = json.loads(content)["format"]
    except (ValueError, LookupError, TypeError, RecursionError):
        version = None
    if type(version) is not int or version < 1:
        raise CorruptError(
            f"{location}/{PATH} is damaged. It holds no data: "
            "delete it, and opening the store for writing makes a new one"
        )
    check_format(version, f"the store at {location}")
    return version
