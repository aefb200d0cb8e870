"""The client's `device=`. A mock transport stands in for the server, which needs more packages."""

import asyncio

import httpx
import numpy as np
import pytest
from blake3 import blake3

from casstore import CorruptError
from casstore.server import AsyncClient, Client
from tests.helpers import MIB, assert_same, weights

pytestmark = pytest.mark.gpu

URL = "http://localhost"


def answering(array, digest=None):
    headers = {
        "x-tensor-dtype": array.dtype.name,
        "x-tensor-dims": ",".join(map(str, array.shape)),
        "x-tensor-traits": "{}",
        "x-blake3": "appended",
    }
    body = array.tobytes() + (digest or blake3(array.tobytes()).digest())
    return httpx.MockTransport(lambda _: httpx.Response(200, headers=headers, content=body))


@pytest.mark.parametrize("shape", [(), (0, 3), (7, 9), (5, MIB + 1)])
def test_a_query_loads_onto_the_gpu(cupy, shape):
    array = weights(int(np.prod(shape))).reshape(shape)

    async def query():
        async with AsyncClient(URL, transport=answering(array)) as client:
            return await client.query("t", device="cuda:0")

    with Client(URL, transport=answering(array)) as client:
        for found in (client.query("t", device="cuda:0"), asyncio.run(query())):
            assert isinstance(found, cupy.ndarray)
            assert_same(found.get(), array)


def test_a_wrong_digest_raises():
    client = Client(URL, transport=answering(weights(9), bytes(32)), retries=0)
    with pytest.raises(CorruptError, match="does not match its digest"):
        client.query("t", device="cuda:0")


def test_a_bad_copy_to_the_device_raises(monkeypatch):
    from casstore._gpu.streams import Stream

    def upload(stream, target, data, real=Stream.upload):
        if data.nbytes == array.nbytes:
            data[0] ^= 1
        real(stream, target, data)

    array = weights(1001)
    monkeypatch.setattr(Stream, "upload", upload)
    with pytest.raises(CorruptError, match="on cuda:0"):
        Client(URL, transport=answering(array)).query("t", device="cuda:0")


def test_a_gpu_array_is_uploaded(cupy):
    def store(request):
        assert request.headers["x-blake3"] == blake3(request.content).hexdigest()
        bodies.append(request.content)
        return httpx.Response(200, headers={"x-version": "1"})

    array, bodies = weights(3 * 200_001).reshape(3, -1), []
    with Client(URL, transport=httpx.MockTransport(store)) as client:
        client.upload("t", cupy.asarray(array))
        client.upload("t", cupy.asarray(array).T)
    assert bodies == [array.tobytes(), array.T.tobytes()]
