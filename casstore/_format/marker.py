"""`casstore.json`, which marks a directory as a store and gives its format."""

import json

from casstore.errors import CorruptError, FormatError

FORMAT = 1
PATH = "casstore.json"
CONTENT = json.dumps({"format": FORMAT}).encode() + b"\n"


def check_format(version: int, what: str) -> None:
    if version > FORMAT:
        raise FormatError(
            f"{what} has format {version}, and this casstore reads formats up to {FORMAT}: "
            "upgrade casstore"
        )


def check_marker(content: bytes, location: str) -> None:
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
