import numpy as np
import pytest
from blake3 import blake3

from tests.helpers import MIB, files_in, flip, noise, weights

pytestmark = pytest.mark.gpu

LEAVES = [*range(1, 34), 63, 64, 65, 127, 128, 129, 1023, 1024, 1025]
SIZES = [
    *range(200),
    *(1024 * leaves + near for leaves in LEAVES for near in (-65, -64, -1, 0, 1, 63, 64, 65)),
]


@pytest.fixture
def stream():
    from casstore._gpu.streams import copy_stream

    with copy_stream(0) as stream:
        yield stream


@pytest.fixture
def kernels(stream):
    from casstore._gpu.kernels import Kernels

    return Kernels()


def assert_hashes(stream, kernels, data, ranges):
    base = stream.upload_table("test", np.frombuffer(data, np.uint8))
    found = kernels.hash(stream, [base + at for at, _ in ranges], [size for _, size in ranges])
    expected = [blake3(data[at : at + size]).hexdigest() for at, size in ranges]
    assert [row.tobytes().hex() for row in found] == expected


@pytest.mark.parametrize("offset", [0, 1, 2, 3, 4, 8, 15])
def test_every_boundary_length_at_every_alignment_in_one_launch(stream, kernels, offset):
    assert_hashes(stream, kernels, noise(2 * MIB), [(offset, size) for size in SIZES])


def test_whole_chunks_among_random_ranges_again_and_again(stream, kernels):
    data, random = noise(9 * MIB), np.random.default_rng(1)
    for _ in range(4):  # scratch is reused, so a launch must leave it ready for the next
        ranges = random.integers(0, 300_000, (100, 2)).tolist()
        assert_hashes(stream, kernels, data, [(0, 8 * MIB), *ranges, (5, 8 * MIB + 1)])


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize("count", [1, 511, 513, 70_001])
def test_planes_are_joined_and_nothing_beside_them_is_written(stream, kernels, width, count):
    planes = np.frombuffer(noise(width * count), np.uint8).reshape(width, count)
    source = stream.upload_table("test", planes)
    out = np.full(planes.size + 2, 7, np.uint8)
    target = stream.upload_table("test target", out)
    kernels.join(stream, [target + 1], [planes.size], width, source + count * np.arange(width))
    stream.download(out, target)
    assert out.tobytes() == b"\7" + planes.T.tobytes() + b"\7"


@pytest.mark.parametrize("fault", ["wrong digests", "no compiler"])
def test_kernels_that_fail_their_self_test_give_way_to_the_host(store, monkeypatch, fault):
    from casstore import CorruptError
    from casstore._gpu import kernels

    monkeypatch.setattr(kernels, "_tested", {})
    if fault == "no compiler":
        monkeypatch.setattr("cupy.RawModule", None)
    else:
        right = kernels.Kernels.hash
        monkeypatch.setattr(kernels.Kernels, "hash", lambda *arguments: right(*arguments) ^ 1)
    value = {"large": weights(3 * MIB), "small": weights(10)}
    store.save("v", value)
    with pytest.warns(RuntimeWarning, match="checked on the host instead"):
        loaded = store.load("v", device="cuda:0")
    store.save("again", loaded)
    for key, array in store.load("again").items():
        np.testing.assert_array_equal(array, value[key])
    flip(files_in(store, "chunks")[0], 99)
    with pytest.raises(CorruptError):
        store.load("v", device="cuda:0")


def test_doctor_reports_the_kernels_and_the_mode_of_reads():
    from casstore._gpu.diagnosis import examine

    found = {finding.topic: finding.state for finding in examine()}
    assert found["cuda:0"].endswith("hashing on the device")
    assert found["reads"].startswith(("cuFile", "compat mode"))
