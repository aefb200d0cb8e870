"""Turns tables into rows. Iterating over a table gives its columns or their names instead."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_ROWS_AT_ONCE = 1024
_PYTHON_NUMBERS = (np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64))


def rows_of(elements: Iterable[Any]) -> Iterator[Any]:
    """Return a table's rows as dicts, or the elements of any other iterable."""
    if _is_instance(elements, "pandas", "DataFrame"):
        return _pandas_rows(elements)
    if _is_instance(elements, "pyarrow", "Table", "RecordBatch", "RecordBatchReader"):
        return _arrow_rows(elements)
    if _is_instance(elements, "polars", "DataFrame"):
        return _arrow_rows(elements.to_arrow())  # type: ignore[attr-defined]
    if isinstance(elements, Mapping):
        return _rows_of_columns(elements)
    if hasattr(type(elements), "columns") and not isinstance(elements, Sequence):
        raise TypeError(
            f"a {type(elements).__module__}.{type(elements).__name__} is a table that casstore "
            "cannot read: pass an iterator of its rows, a pandas DataFrame or an Arrow table"
        )
    return iter(elements)


def _is_instance(value: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in classes))


def _rows_of_columns(columns: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    lengths = {}
    for key, column in columns.items():
        is_table = hasattr(type(column), "columns") or hasattr(type(column), "column_names")
        is_single = isinstance(column, str | bytes | Mapping | set) or not getattr(
            column, "ndim", 1
        )
        if is_table or is_single or not hasattr(column, "__len__"):
            raise TypeError(
                f"elements[{key!r}] is a {type(column).__name__}, but a dict must hold columns, "
                "such as lists or arrays. To store the dict as one element, put it in a list"
            )
        lengths[key] = len(column)
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns must have the same length, but have {lengths}")
    return _zipped(list(columns), map(_values_of, columns.values()))


def _zipped(keys: list[Any], columns: Iterable[Iterable[Any]]) -> Iterator[dict[Any, Any]]:
    if len(set(keys)) < len(keys):
        raise ValueError(f"the table's columns must have different names, but have {keys}")
    return (dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True))


def _pandas_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    index = frame.index
    if any(name is not None for name in index.names) or index.dtype.kind not in "iu":
        frame = frame.reset_index()  # the index holds data, and not only row numbers
    columns = [_values_of(column) for _, column in frame.items()]
    return _zipped(frame.columns.tolist(), columns)


def _arrow_rows(table: Any) -> Iterator[dict[Any, Any]]:
    _zipped(keys := table.schema.names, [])
    batches = table if _is_instance(table, "pyarrow", "RecordBatchReader") else [table]
    return (row for batch in batches for row in _zipped(keys, map(_values_of, batch.columns)))


def _values_of(column: Any) -> Iterable[Any]:
    if _is_instance(column, "pandas", "Series", "Index"):
        return _pandas_values(column.array)
    if _is_instance(column, "pyarrow", "Array", "ChunkedArray"):
        return _arrow_values(column)
    if type(column) is np.ndarray and column.ndim == 1:
        return _numpy_values(column)
    return column  # type: ignore[no-any-return]


def _numpy_values(column: Any) -> Iterator[Any]:
    """Yield Python's numbers and text where those have the column's type, and else NumPy's."""
    is_python = column.dtype in _PYTHON_NUMBERS or column.dtype.kind in "US"
    for start in range(0, len(column), _ROWS_AT_ONCE):
        part = column[start : start + _ROWS_AT_ONCE]
        yield from part.tolist() if is_python else part


def _pandas_values(column: Any) -> Iterator[Any]:
    dtype = getattr(column.dtype, "numpy_dtype", column.dtype)
    is_numpy = _is_instance(column.dtype, "pandas.core.dtypes.dtypes", "NumpyEADtype")
    if (is_numpy or isinstance(column.dtype, np.dtype)) and dtype.kind != "O":
        yield from _numpy_values(np.asarray(column))
        return
    for value, is_missing in zip(column, column.isna(), strict=True):
        if is_missing:
            yield None
        elif isinstance(value, np.number | np.bool_) and value.dtype in _PYTHON_NUMBERS:
            yield value.item()
        else:
            yield _without_pandas(value)


def _arrow_values(column: Any) -> Iterator[Any]:
    types, number = sys.modules["pyarrow"].types, None
    if types.is_integer(column.type) or types.is_floating(column.type):
        dtype = np.dtype(str(column.type).replace("halffloat", "f2").replace("float", "f4"))
        number = None if dtype in _PYTHON_NUMBERS else dtype.type
    for start in range(0, len(column), _ROWS_AT_ONCE):
        for value in column.slice(start, _ROWS_AT_ONCE).to_pylist():
            yield _without_pandas(value) if number is None or value is None else number(value)


def _without_pandas(value: Any) -> Any:
    """Convert a time of pandas. One with a zone and nanoseconds is left for the save to refuse."""
    if _is_instance(value, "pandas", "Timestamp", "Timedelta"):
        if getattr(value, "tzinfo", None) is None:
            return value.to_numpy()
        return value if value.nanosecond else value.to_pydatetime()
    return value
