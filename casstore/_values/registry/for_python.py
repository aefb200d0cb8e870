"""Codecs for the standard library's types."""

import io
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sized
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import partial
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from casstore._values.registry.base import Codec, name_of
from casstore.errors import UnsupportedValueError

S = TypeVar("S", bound=Sized)

_FACTORIES = (bool, int, float, complex, str, bytes, bytearray, list, tuple, set, frozenset, dict)


def _hashable(value: Any) -> Any:
    """Make a decoded key or set member hashable. An unregistered record becomes a tuple."""
    if type(value) in (dict, list, tuple):
        return tuple(map(_hashable, value.values() if type(value) is dict else value))
    return value


def _require_size(collection: S, count: int) -> S:
    if len(collection) != count:
        raise UnsupportedValueError(
            "some dict keys or set members would be equal as plain data: "
            "pass their classes to casstore.register"
        )
    return collection


def _sorted_members(members: set[Any] | frozenset[Any]) -> list[Any]:
    """Sort independently of the process's hash seed, so that equal sets are stored identically."""
    kinds = set(map(type, members))
    return sorted(members) if kinds in ({int}, {str}) else sorted(members, key=repr)


def _decode_set(cls: type, members: list[Any]) -> Any:
    return _require_size(cls(map(_hashable, members)), len(members))


def _encode_mapping(mapping: Any) -> dict[str, Any]:
    """Encode keys and values as two dicts with the same labels, by which templates are matched."""
    parts: dict[str, Any] = {"keys": {}, "values": {}, **getattr(mapping, "__dict__", {})}
    for key, value in mapping.items():
        label = key
        if type(key) not in (str, int):
            label = repr(key)
            while label in mapping or label in parts["keys"]:
                label += f"#{len(parts['keys'])}"
        parts["keys"][label], parts["values"][label] = key, value
    return parts


def _decode_mapping(cls: type, parts: dict[str, Any]) -> Any:
    keys, values = parts["keys"], parts["values"]
    mapping = cls({_hashable(keys[label]): value for label, value in values.items()})
    if "_metadata" in parts:
        mapping._metadata = parts["_metadata"]
    return _require_size(mapping, len(values))


def _encode_time(moment: datetime | time) -> dict[str, Any]:
    local = moment.replace(tzinfo=None).isoformat()
    return {"local": local, "zone": moment.tzinfo, "fold": moment.fold}


def _decode_time(cls: type[datetime | time], parts: dict[str, Any]) -> datetime | time:
    if type(parts["zone"]) in (dict, list, tuple, str, int):
        raise UnsupportedValueError(
            "the tzinfo class of a stored time is not registered: pass it to casstore.register"
        )
    return cls.fromisoformat(parts["local"]).replace(tzinfo=parts["zone"], fold=parts["fold"])


def _encode_zone(zone: ZoneInfo) -> str:
    if zone.key is None:
        raise UnsupportedValueError(
            "the time zone was read from a file and has no name: create it with ZoneInfo(name)"
        )
    return zone.key


def _decode_zone(key: str) -> ZoneInfo:
    try:
        return ZoneInfo(key)
    except ZoneInfoNotFoundError:
        raise UnsupportedValueError(f"the time zone {key!r} is unknown: install tzdata") from None


def _torch_version(text: str) -> str:
    module = sys.modules.get("torch.torch_version")
    return text if module is None else module.TorchVersion(text)


def _leaf(cls: type, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> Codec:
    # Use the public module's name, because the defining module varies between Python versions.
    module = cls.__module__.partition(".")[0].lstrip("_")
    return Codec(f"{module}.{cls.__name__}", cls, encode, decode)


def _leaf_of_fields(cls: type, *fields: str) -> Codec:
    return _leaf(cls, lambda v: [getattr(v, field) for field in fields], lambda parts: cls(*parts))


_MAPPINGS = {
    cls: Codec(name_of(cls), None, _encode_mapping, partial(_decode_mapping, cls), "container")
    for cls in (dict, OrderedDict, Counter)
}
_DEFAULT_DICTS = {
    factory: Codec(
        f"collections.defaultdict[{getattr(factory, '__name__', None)}]",
        None,
        dict,
        partial(defaultdict, factory),
        "container",
    )
    for factory in (None, *_FACTORIES, OrderedDict, Counter, deque)
}
_TORCH_VERSION = Codec("torch.torch_version.TorchVersion", None, str.__str__, _torch_version)

CODECS = [
    *(_leaf(cls, _sorted_members, partial(_decode_set, cls)) for cls in (set, frozenset)),
    *(_leaf(cls, str, cls) for cls in (PosixPath, PurePosixPath, PureWindowsPath, Decimal, UUID)),
    *(_leaf_of_fields(cls, "start", "stop", "step") for cls in (range, slice)),
    *(_leaf(cls, _encode_time, partial(_decode_time, cls)) for cls in (datetime, time)),
    _leaf_of_fields(complex, "real", "imag"),
    _leaf_of_fields(timedelta, "days", "seconds", "microseconds"),
    _leaf(date, date.isoformat, date.fromisoformat),
    _leaf(timezone, lambda zone: zone.__getinitargs__(), lambda parts: timezone(*parts)),
    _leaf(ZoneInfo, _encode_zone, _decode_zone),
    _leaf(bytearray, bytes, lambda data: bytearray(memoryview(data))),
    _leaf(io.BytesIO, io.BytesIO.getvalue, io.BytesIO),
    Codec("argparse.Namespace", Namespace, vars, lambda given: Namespace(**given), "container"),
    Codec(
        "collections.deque",
        deque,
        lambda queue: {"items": list(queue), "maxlen": queue.maxlen},
        lambda parts: deque(parts["items"], parts["maxlen"]),
        "container",
    ),
    *_MAPPINGS.values(),
    *_DEFAULT_DICTS.values(),
    _TORCH_VERSION,
]


def codec_of(value: Any) -> Codec | None:
    if (cls := type(value)) is defaultdict:
        if not any(value.default_factory is factory for factory in _DEFAULT_DICTS):
            raise UnsupportedValueError(
                f"the factory of a defaultdict must be a builtin type, not {value.default_factory}"
                ": convert it with dict()"
            )
        return _DEFAULT_DICTS[value.default_factory]
    return _TORCH_VERSION if name_of(cls) == _TORCH_VERSION.name else _MAPPINGS.get(cls)
