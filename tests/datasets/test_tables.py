"""`save_dataset` of a table stores its rows."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from casstore.datasets import Dataset, save_dataset, save_dataset_async
from tests.helpers import assert_same

COLUMNS = {
    "id": np.array([2**60 + 1, 2]),
    "score": np.array([0.1, 2], np.float32),
    "ok": np.array([True, False]),
    "text": ["a", None],
    "tokens": [[1], [2, 3]],
}
ROWS = [
    {"id": 2**60 + 1, "score": np.float32(0.1), "ok": True, "text": "a", "tokens": [1]},
    {"id": 2, "score": np.float32(2), "ok": False, "text": None, "tokens": [2, 3]},
]


def stored(store, table):
    save_dataset(store, "d", table)
    return list(Dataset(store, "d"))


@pytest.mark.parametrize(
    "make",
    [
        dict,
        pd.DataFrame,
        lambda columns: pd.DataFrame(columns, index=[7, 3]).convert_dtypes(convert_floating=False),
        lambda columns: dict(pd.DataFrame(columns)),
        pa.table,
        pa.record_batch,
        lambda columns: pa.table(columns).to_reader(max_chunksize=1),
    ],
)
def test_rows_keep_the_types_of_their_columns(quick_store, make):
    assert_same(stored(quick_store, make(COLUMNS)), ROWS)


def test_arrays_times_and_an_index_with_data(quick_store):
    images = np.arange(8, dtype="u1").reshape(2, 2, 2)
    assert_same(stored(quick_store, {"x": images}), [{"x": image} for image in images])
    times = pd.to_datetime(["2020-01-02 00:00:00.000000001", "2021-01-01 00:00:00.000000000"])
    columns = {"at": times, "utc": times.floor("s").tz_localize("UTC"), "n": pd.array([1, None])}
    frame = pd.DataFrame(columns, index=pd.Index(["a", "b"], name="key"))
    for table in (frame, pa.Table.from_pandas(frame)):
        first, second = stored(quick_store, table)
        at = np.datetime64("2020-01-02T00:00:00.000000001")
        assert first == {"key": "a", "at": at, "utc": datetime(2020, 1, 2, tzinfo=UTC), "n": 1}
        assert second["n"] is None


class LazyTable:
    columns = ("x",)

    def __iter__(self):
        return iter(self.columns)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"x": [1], "y": [1, 2]}, "same length"),
        ({"x": "ab"}, "must hold columns"),
        ({"x": np.array(1)}, "must hold columns"),
        ({"train": pa.table({"x": [1]})}, "must hold columns"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "different names"),
        (pa.table([[1], [2]], names=["x", "x"]), "different names"),
        (LazyTable(), "cannot read"),
    ],
)
def test_a_bad_table_changes_nothing(quick_store, table, message):
    version = save_dataset(quick_store, "d", [1]).version
    with pytest.raises((TypeError, ValueError), match=message):
        save_dataset(quick_store, "d", table)
    assert quick_store.info("d").version == version


@pytest.mark.anyio
async def test_awaited(quick_store):
    await save_dataset_async(quick_store, "d", pd.DataFrame(COLUMNS))
    assert_same(list(Dataset(quick_store, "d")), ROWS)
