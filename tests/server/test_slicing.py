"""Streamed slices, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from casstore import Store
from casstore._core import Selection
from casstore._repository.objects import ranges
from casstore._repository.objects.ranges import RangeReader
from casstore.server._protocol import format_index, parse_index
from tests.helpers import MIB, noise, weights
from tests.trials.syscalls import bytes_read


@pytest.mark.parametrize("shape", [(), (7,), (5000,), (3, 2500), (13, 17, 19), (2, 0, 3)])
def test_any_index_gives_what_numpy_gives(any_store, small_chunks, monkeypatch, shape):
    monkeypatch.setattr(ranges, "_BLOCK_BYTES", 256)
    array = np.arange(np.prod(shape), dtype="int32").reshape(shape)
    any_store.save("t", array)
    snapshot = any_store._repository.snapshot("t")

    @settings(max_examples=60)
    @given(basic_indices(shape, allow_newaxis=True) | st.just(()))
    def check(index):
        wanted = Selection(shape, parse_index(format_index(index)))
        assert wanted.shape == array[index].shape
        reads = snapshot.stream(snapshot.node(), wanted)
        assert b"".join(read().tobytes() for read in reads) == array[index].tobytes()

    check()


def test_small_slices_of_compressed_planes(tmp_path):
    store, array = Store(tmp_path, compression="zstd"), weights(MIB + 5)
    store.save("t", array)
    snapshot = store._repository.snapshot("t")
    for index in (np.s_[131_070:131_075], np.s_[-9::2], np.s_[300_000:200_000:-7]):
        (read,) = snapshot.stream(snapshot.node(), Selection(array.shape, index))
        assert read().tobytes() == array[index].tobytes()


def test_only_the_first_range_reads_a_whole_file_and_few_files_are_remembered(store, monkeypatch):
    def read(digest):
        with store._repository.blobs.open(digest) as content:
            assert reader.read(content, 5, 9).tobytes() == blobs[digest][5:9]

    def bytes_read_for(digest):
        return bytes_read(lambda: read(digest))

    blobs = {store.put(data): data for data in (noise(MIB, seed) for seed in range(3))}
    monkeypatch.setattr(ranges, "_REMEMBERED_BYTES", 1600)
    reader = RangeReader(verify=True)
    first, second, third = blobs
    found = [bytes_read_for(each) > MIB for each in (first, second, first, third, first, second)]
    assert found == [True, True, False, True, False, True]
