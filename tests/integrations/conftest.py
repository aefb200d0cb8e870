import gc
import tempfile
import threading

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForSequenceClassification

from bench.models import MINI_LM
from casstore._core import Transaction


@pytest.fixture(autouse=True)
def _one_thread_and_own_temporary_files(tmp_path_factory, monkeypatch):
    """Sums on one thread have one order, so that weights can be compared bit for bit."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _short_collections():
    """Each `train()` runs the garbage collector, which would walk all that has been imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def mini_lm():
    """The folder of a real model, as the hub's cache has it."""
    patterns = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.txt"]
    return snapshot_download(MINI_LM, allow_patterns=patterns)


@pytest.fixture(scope="session")
def classifier(mini_lm):
    """That model's first layer and commonest words, under a new head."""
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(mini_lm, num_hidden_layers=1)
    model.resize_token_embeddings(2048)
    return model


class Disk:
    """Stands between background saves and their commit."""

    def __init__(self):
        self.is_open = threading.Event()
        self.is_open.set()
        self.is_full_for = lambda name: False

    def before(self, name):
        assert self.is_open.wait(60)
        if self.is_full_for(name):
            raise OSError(28, "No space left on device")


@pytest.fixture
def disk(monkeypatch):
    disk, prepare = Disk(), Transaction.prepare

    def gated(self, name, *arguments, **options):
        disk.before(name)
        return prepare(self, name, *arguments, **options)

    monkeypatch.setattr(Transaction, "prepare", gated)
    yield disk
    disk.is_open.set()
