import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.server.running import Server


@pytest.fixture(autouse=True)
def direct_and_tokenless(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("CASSTORE_TOKEN", raising=False)


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    location = tmp_path_factory.mktemp("served") / "store"
    with Server(location, setup="import os; os.environ.pop('CASSTORE_TOKEN', None)") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """One process for many tests. Each finds the store empty, and must leave no traceback."""
    logged = len(shared_server.log())
    yield shared_server
    store = shared_server.store
    for name in store.names():
        store.delete(name)
    for tree in ("chunks", "blobs"):
        for file in [path for path in Path(store.location, tree).rglob("*") if path.is_file()]:
            file.unlink()
    assert "Traceback" not in shared_server.log()[logged:]


@pytest.fixture
def serve(tmp_path):
    """Starts servers of the test's own."""
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, tmp_path / "store", ignore_errors=True)
        yield lambda *flags, **more: stack.enter_context(Server(tmp_path / "store", *flags, **more))
