import ml_dtypes
import numpy as np
import pytest

from casstore import CorruptError, Store
from casstore._engine import engine
from casstore._format import frames
from casstore._repository.objects.ranges import RangeReader
from tests.helpers import MIB, assert_same, files_in, flip, weights


def sparse(count):
    return np.where(np.random.default_rng(1).random(count) < 0.05, weights(count), np.float32(0))


KINDS = {
    "float16": (lambda count: weights(count, dtype="float16"), 0.86),
    "float8": (lambda count: (weights(count) * 500).astype(ml_dtypes.float8_e4m3fn), 0.83),
    "float64": (lambda count: weights(count, dtype="float64"), 0.48),
    "second moments": (lambda count: weights(count) ** 2, 0.85),
    "sparse": (sparse, 0.17),
    "token ids": (lambda count: np.random.default_rng(0).integers(0, 50_000, count), 0.26),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_tensor_shrink(tmp_path, kind):
    make, share = KINDS[kind]
    store, array = Store(tmp_path, compression="zstd", durable=False), make(MIB // 2 + 3)
    store.save("v", array)
    (chunk,) = files_in(store, "chunks")
    assert chunk.stat().st_size < share * array.nbytes
    assert_same(store.load("v"), array)


@pytest.fixture
def compressed(tmp_path):
    store = Store(tmp_path, compression="zstd", durable=False)
    store.save("v", array := weights(3 * MIB + 5, dtype=ml_dtypes.bfloat16))
    (path,) = files_in(store, "chunks")
    return store, array, path


def read_range(store, path, start, stop):
    with store._repository.chunks.open(path.stem) as content:
        return RangeReader(verify=True).read(content, start, stop).tobytes()


def test_a_range_is_checked_by_its_own_frames_alone(compressed):
    store, array, path = compressed
    flip(path, 1000)
    assert read_range(store, path, MIB + 1, 7 * MIB // 2) == array.tobytes()[MIB + 1 : 7 * MIB // 2]
    for read in (lambda: read_range(store, path, 0, 10), lambda: store.load("v")):
        with pytest.raises(CorruptError):
            read()


def test_damage_that_only_a_range_would_meet_is_found_and_repaired(compressed):
    store, array, path = compressed
    flip(path, 4)  # the spare bit of the first frame's header
    assert_same(store.load("v"), array)
    with pytest.raises(CorruptError, match="frame 0"):
        read_range(store, path, 0, 10)
    assert store.check().damaged_names == ["v"]
    store.save("v", array)
    assert read_range(store, path, 0, 10) == array.tobytes()[:10]


def test_valid_frames_that_decode_to_other_content_are_caught(compressed):
    store, array, path = compressed
    other = engine.encode([(array[::-1].tobytes(), 2)])[0]
    pieces, _ = frames.file_of(array.tobytes(), path.stem, 2, other)
    path.write_bytes(b"".join(pieces))
    with pytest.raises(CorruptError, match="does not match its digest"):
        store.load("v")
    assert store.check().damaged_names == ["v"]
