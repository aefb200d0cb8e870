"""Codecs for pandas. Numbers and times stay arrays, so that they deduplicate and compress."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd  # type: ignore[import-untyped,unused-ignore]

from casstore._values.registry.base import Codec
from casstore.errors import UnsupportedValueError

_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)


def _encode_column(column: Any) -> list[Any]:
    """Encode the values of a series or a flat index, as a tag for the dtype and its parts."""
    array, dtype = column.array, column.dtype
    if isinstance(dtype, np.dtype):
        values = np.asarray(array)
        return ["objects", values.tolist()] if dtype.hasobject else ["numpy", values]
    if isinstance(dtype, pd.CategoricalDtype):
        return ["categories", array.codes, dtype.categories, dtype.ordered]
    if isinstance(dtype, pd.DatetimeTZDtype):
        return ["zoned", np.asarray(array.tz_convert(None)), _zone(dtype.tz)]
    if isinstance(array, _MASKED):
        return ["masked", array.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0)), array.isna()]
    if isinstance(dtype, pd.StringDtype):
        texts = [
            text.encode("utf-8", "surrogatepass") for text in array.to_numpy(object, na_value="")
        ]
        ends = np.cumsum([len(text) for text in texts], dtype=np.int64)
        missing = np.asarray(array.isna())
        return ["strings", b"".join(texts), ends, missing, dtype.storage, dtype.na_value is pd.NA]
    if isinstance(dtype, pd.ArrowDtype):
        return ["arrow", array.__arrow_array__()]
    if isinstance(dtype, pd.PeriodDtype):
        return ["periods", array.asi8, dtype.name]
    if isinstance(dtype, pd.IntervalDtype):
        return ["intervals", array.left, array.right, array.closed]
    raise UnsupportedValueError(f"the dtype {dtype} is not supported: convert it with astype()")


def _zone(zone: Any) -> Any:
    """Return a time zone, or the name of one from `pytz`, which pandas 2 uses."""
    return getattr(zone, "zone", None) or zone


def _decode_objects(values: list[Any]) -> Any:
    return np.fromiter(values, object, len(values))


def _decode_masked(values: Any, mask: Any) -> Any:
    return dict(zip("iufb", _MASKED[:1] + _MASKED, strict=True))[values.dtype.kind](values, mask)


def _decode_strings(data: bytes, ends: Any, missing: Any, storage: str, has_na: bool) -> Any:
    spans = zip([0, *ends.tolist()], ends.tolist(), strict=False)
    texts = _decode_objects([data[a:b].decode("utf-8", "surrogatepass") for a, b in spans])
    texts[missing] = None
    options = {} if has_na else {"na_value": np.nan}
    try:
        dtype = pd.StringDtype(storage, **options)
    except ImportError:  # it was saved with pyarrow installed
        dtype = pd.StringDtype("python", **options)
    return pd.array(texts, dtype)


_DECODERS: dict[str, Callable[..., Any]] = {
    "numpy": lambda values: values,
    "objects": _decode_objects,
    "categories": pd.Categorical.from_codes,
    "zoned": lambda values, zone: pd.DatetimeIndex(values, tz="UTC").tz_convert(zone).array,
    "masked": _decode_masked,
    "strings": _decode_strings,
    "arrow": lambda array: pd.arrays.ArrowExtensionArray(array),
    "periods": lambda ordinals, name: pd.arrays.PeriodArray(
        ordinals, pd.api.types.pandas_dtype(name)
    ),
    "intervals": pd.arrays.IntervalArray.from_arrays,
}


def _decode_column(cls: Any, encoded: list[Any], **options: Any) -> Any:
    values = _DECODERS[encoded[0]](*encoded[1:])
    # Give the dtype, or pandas would infer another for objects.
    return cls(values, dtype=values.dtype, copy=False, **options)


def _encode_index(index: Any) -> dict[str, Any]:
    if isinstance(index, pd.MultiIndex):
        return {"levels": [*index.levels], "codes": [*index.codes], "names": [*index.names]}
    if isinstance(index, pd.RangeIndex):
        return {"range": range(index.start, index.stop, index.step), "name": index.name}
    frequency = None
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and index.freq is not None:
        try:
            is_named = pd.tseries.frequencies.to_offset(frequency := index.freqstr) == index.freq
        except ValueError:
            is_named = False
        if not is_named:
            raise UnsupportedValueError(
                f"the index's frequency {index.freq!r} would be lost: set index.freq = None"
            )
    return {"values": _encode_column(index), "name": index.name, "frequency": frequency}


def _decode_index(parts: dict[str, Any]) -> Any:
    if "levels" in parts:
        return pd.MultiIndex(parts["levels"], parts["codes"], names=parts["names"])
    if "range" in parts:
        return pd.RangeIndex.from_range(parts["range"], parts["name"])
    index = _decode_column(pd.Index, parts["values"], name=parts["name"], tupleize_cols=False)
    return type(index)(index, freq=parts["frequency"]) if parts["frequency"] else index


def _common_parts(value: Any) -> dict[str, Any]:
    allows_duplicates = value.flags.allows_duplicate_labels
    return {"index": value.index, "attrs": value.attrs, "duplicates": allows_duplicates}


def _with_common_parts(value: Any, parts: dict[str, Any]) -> Any:
    value.index, value.attrs = parts["index"], parts["attrs"]
    value.flags.allows_duplicate_labels = parts["duplicates"]
    return value


def _encode_series(series: Any) -> dict[str, Any]:
    return {"values": _encode_column(series), "name": series.name, **_common_parts(series)}


def _decode_series(parts: dict[str, Any]) -> Any:
    return _with_common_parts(_decode_column(pd.Series, parts["values"], name=parts["name"]), parts)


def _encode_frame(frame: Any) -> dict[str, Any]:
    values = [_encode_column(column) for _, column in frame.items()]
    return {"values": values, "columns": frame.columns, **_common_parts(frame)}


def _decode_frame(parts: dict[str, Any]) -> Any:
    # By position, because labels may repeat.
    columns = dict(enumerate(_decode_column(pd.Series, each) for each in parts["values"]))
    frame = pd.DataFrame(columns, pd.RangeIndex(len(parts["index"])))
    frame.columns = parts["columns"]
    return _with_common_parts(frame, parts)


def _decode_timestamp(parts: list[Any]) -> Any:
    moment = pd.Timestamp(parts[0])
    return moment if parts[1] is None else moment.tz_localize("UTC").tz_convert(parts[1])


def _codec(
    name: str, cls: type, encode: Callable[[Any], Any], decode: Callable[[Any], Any]
) -> Codec:
    return Codec(f"casstore.pandas.{name}", cls, encode, decode)


_INDEX = _codec("Index", pd.Index, _encode_index, _decode_index)
_BY_TYPE = {
    codec.cls: codec
    for codec in (
        _INDEX,
        _codec("DataFrame", pd.DataFrame, _encode_frame, _decode_frame),
        _codec("Series", pd.Series, _encode_series, _decode_series),
        _codec("Timestamp", pd.Timestamp, lambda at: [at.asm8, _zone(at.tz)], _decode_timestamp),
        _codec("Timedelta", pd.Timedelta, lambda span: span.asm8, pd.Timedelta),
        _codec("NA", type(pd.NA), lambda _: None, lambda _: pd.NA),
        _codec("NaT", type(pd.NaT), lambda _: None, lambda _: pd.NaT),
    )
}

CODECS = {codec.name: codec for codec in _BY_TYPE.values()}


def codec_of(value: Any) -> Codec | None:
    return _INDEX if isinstance(value, pd.Index) else _BY_TYPE.get(type(value))
