"""The types of pandas, Arrow, Pillow and Hugging Face come back as they were."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import casstore
from casstore import LimitError, Store, UnsupportedValueError
from casstore._values import registry
from casstore.datasets import Dataset, save_dataset
from tests.helpers import run_python

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DAYS = pd.date_range("2024-10-27", periods=3, freq="h", tz="Europe/Berlin", name="when")
COLUMNS = [
    pd.Series([1.5, np.nan, -0.0], dtype="float32"),
    pd.Series(["é", None, ""]),
    pd.Series(["é", None, ""], dtype="string[python]"),
    pd.Series(["a", "b", None], dtype=object),
    pd.Series([[1, 2], (3, 4), np.arange(2)], dtype=object).iloc[[0, 1, 1]].reset_index(drop=True),
    pd.Series([pd.NA, DAYS[2], pd.Timedelta(1)], dtype=object),
    pd.Series([DAYS[0].tz_localize(None), pd.NaT, Decimal(1)], dtype=object),
    pd.Series([1 << 63, None, 0], dtype="UInt64"),
    pd.Series([0.5, None, 0], dtype="Float32"),
    pd.Series([True, None, False], dtype="boolean"),
    pd.Series(pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True)),
    pd.Series(pd.cut([1, 5, 9], 2)),
    pd.Series(DAYS),
    pd.Series(pd.to_datetime(["2020-01-01", None, "2021-01-01"])),
    pd.Series(pd.to_timedelta([1, None, 3], "s")),
    pd.Series(pd.PeriodIndex(["2020-01", None, "2020-03"], freq="M")),
    pd.Series([[1], None, []], dtype=pd.ArrowDtype(pa.list_(pa.int8()))),
]


@pytest.fixture
def loaded(tmp_path):
    store = Store(tmp_path, durable=False)
    return lambda value, **options: store.save("v", value) and store.load("v", **options)


def test_frames_keep_their_dtypes_and_labels(loaded):
    frame = pd.concat(COLUMNS, axis=1)
    frame.attrs["source"] = "test"
    pairs = pd.MultiIndex.from_tuples([("a", 1), ("a", None), ("b", 1)], names=["x", None])
    frames = [frame, frame[:0], frame[[]], frame[::-2], pd.DataFrame(), frame.set_axis(pairs)]
    frames += [frame.set_axis(DAYS), frame.set_axis(["same"] * len(COLUMNS), axis=1)]
    frames += [
        pd.DataFrame({"a": [1, 2, 3]}, pd.Index(column)) for column in COLUMNS[:4] + COLUMNS[7:-1]
    ]
    for found, expected in zip(loaded(frames, framework="torch"), frames, strict=True):
        pd.testing.assert_frame_equal(found, expected, check_index_type=True, check_exact=True)
        assert found.attrs == expected.attrs
    for found, expected in zip(loaded(COLUMNS), COLUMNS, strict=True):
        pd.testing.assert_series_equal(found, expected, check_exact=True)
    (edited := loaded(frame)).iloc[0, 0] = 7
    assert edited.iloc[0, 0] == 7


def test_what_a_frame_would_lose_is_refused(loaded):
    class Frame(pd.DataFrame):
        pass

    holidays = pd.offsets.CustomBusinessDay(holidays=["2024-01-02"])
    for value in (
        Frame(),
        pd.Series([0, 1], dtype="Sparse[int]"),
        pd.Series([len]),
        pd.date_range("2024-01-01", periods=3, freq=holidays),
    ):
        with pytest.raises(UnsupportedValueError):
            loaded(value)


def test_a_registered_codec_replaces_the_built_in_one(loaded, monkeypatch):
    monkeypatch.setattr(registry, "_by_type", {})
    monkeypatch.setattr(registry, "_by_name", {})
    casstore.register(pd.DataFrame, encode=len, decode=lambda rows: f"{rows} rows")
    assert loaded(pd.DataFrame({"a": [1]})) == "1 rows"


def test_arrow(loaded):
    table = pa.table(
        {"a": [1, None], "b": pa.array(["x", "y"]).dictionary_encode()}, metadata={"k": "v"}
    )
    table = pa.concat_tables([table, table])
    for value in (
        table,
        table[1:3],
        table[:0],
        table.to_batches()[0],
        table["b"],
        pa.array([[1.5]]),
    ):
        found = loaded(value)
        assert (type(found), found.equals(value)) == (type(value), True)
    assert loaded(table).schema.metadata == {b"k": b"v"}


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I;16", "F"])
def test_images(loaded, mode):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 11, 3), np.uint8)
    image = Image.fromarray(pixels).convert("L" if mode == "I;16" else "RGB").convert(mode)
    image.save(file := io.BytesIO(), "TIFF", dpi=(72, 72))
    for value in (image, Image.open(file)):
        found = loaded(value)
        assert (found.mode, found.getpalette(), found.format) == (
            mode,
            value.getpalette(),
            value.format,
        )
        assert (found.tobytes(), found.size, found.info) == (
            value.tobytes(),
            value.size,
            value.info,
        )


def test_an_animation_is_refused(loaded):
    first, second = (Image.new("L", (2, 2), shade) for shade in (0, 255))
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=[second])
    with pytest.raises(UnsupportedValueError, match="several frames"):
        loaded(Image.open(file))


def test_the_output_of_a_tokenizer(loaded, tmp_path):
    import tokenizers
    import torch
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?")
    batch = tokenizer(["a b", "a"], padding=True, return_tensors="np")
    found = loaded(batch, framework="torch")
    assert (type(found), type(found.input_ids)) == (type(batch), torch.Tensor)
    assert (found.input_ids.tolist(), found.word_ids(1)) == ([[1, 0], [1, 0]], [0, None])
    assert loaded(backend.encode("a b")).offsets == [(0, 1), (2, 3)]
    assert loaded(transformers.BatchFeature({"pixels": np.ones(2)})).pixels.sum() == 2
    rows = [
        {"text": tokenizer(text), "image": Image.new("L", (2, 2), len(text))}
        for text in ("a", "b a")
    ]
    save_dataset(store := Store(tmp_path, durable=False), "rows", rows)
    assert list(Dataset(store, "rows")) == rows


def test_a_library_is_imported_only_when_its_type_is_met(tmp_path):
    Store(tmp_path).save("v", {"plain": {1j}, "image": Image.new("L", (1, 1))})
    code = """
        import sys, casstore
        def imported():
            print(*sorted({"pandas", "pyarrow", "PIL", "tokenizers"} & {*sys.modules}), ".")
        store = casstore.Store(sys.argv[1])
        store.save("w", store.load("v", keys=["plain"]))
        imported()
        store.load("v")
        imported()
    """
    assert run_python(code, tmp_path).stdout == ".\nPIL .\n"


def test_a_key_that_is_nested_too_deep(loaded):
    key = ()
    for _ in range(5000):
        key = (key,)
    for value in ({key: 1}, {key}):
        with pytest.raises(LimitError, match="nested"):
            loaded(value)
