"""An attached Accelerator beside a stock one."""

import os

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, ProjectConfiguration

from casstore import ConflictError, NotFoundError
from casstore.integrations.transformers import attach
from casstore.interop import export_folder
from tests.helpers import files_in, flip
from tests.integrations.libraries import unchanged_libraries
from tests.integrations.processes import as_bytes, on_two_ranks


@pytest.fixture(autouse=True)
def _no_shared_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Loop:
    """Its data comes from the random state, which differs between ranks."""

    def __init__(self, seed=0, accelerator=None, **project):
        torch.manual_seed(seed)
        self.accelerator = accelerator or Accelerator(
            cpu=True, project_config=ProjectConfiguration(**project)
        )
        model = torch.nn.Sequential(torch.nn.Linear(160, 320), torch.nn.Linear(320, 3))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
        prepared = self.accelerator.prepare(model, optimizer, scheduler)
        self.model, self.optimizer, self.scheduler = prepared
        self.counter = Counter()
        self.accelerator.register_for_checkpointing(self.counter)
        torch.manual_seed(seed + self.accelerator.process_index)

    def train(self, until, folder=None):
        while self.counter.count < until:
            self.accelerator.backward(self.model(torch.randn(4, 160)).square().mean())
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            self.counter.count += 1
            if folder is not None and self.counter.count % 2 == 0:
                self.accelerator.save_state(f"{folder}/step_{self.counter.count}")
        return None if self.accelerator.is_fsdp2 else as_bytes(self.model)


def attached(store, seed=0, options=None, **project):
    loop = Loop(seed, **project)
    return loop, attach(loop.accelerator, store, "run", **options or {})


@pytest.mark.parametrize("how", ["newest", "folder", "name", "stock folder", "exported"])
def test_resuming_ends_on_the_same_weights(store, tmp_path, how):
    weights = Loop().train(6, tmp_path / "stock")
    loop, _ = attached(store)
    loop.train(4, tmp_path / "out")
    loop.accelerator.end_training()
    assert (store.names(), (tmp_path / "out").exists()) == (["run/2", "run/4"], False)
    export_folder(store, "run/2", tmp_path / "2")
    assert sorted(os.listdir(tmp_path / "2")) == sorted(os.listdir(tmp_path / "stock/step_2"))
    places = {"folder": "out/step_2", "stock folder": "stock/step_2", "exported": "2"}
    loop = Loop(1) if how == "exported" else attached(store, 1)[0]
    loop.accelerator.load_state(
        tmp_path / places[how] if how in places else {"name": "run/2", "newest": None}[how]
    )
    assert loop.counter.count == (4 if how == "newest" else 2)
    assert loop.train(6) == weights


def test_no_folder_replaces_another(store, tmp_path):
    loop, run = attached(store)
    for count, folder in enumerate(["step_10", "epoch_1", "best", "last", "last"], 1):
        loop.train(count)
        name = loop.accelerator.save_state(tmp_path / folder)
    loop.accelerator.load_state(tmp_path / "best")
    loop.accelerator.save_state(tmp_path / "final")
    run.close()
    assert (name, run.steps()) == ("run/14", [10, 11, 12, 14, 15])
    for folder, count in (("epoch_1", 2), ("last", 5), ("final", 3)):
        loop.accelerator.load_state(tmp_path / folder)
        assert loop.counter.count == count
    with pytest.raises(ValueError, match="neither a folder nor a checkpoint"):
        loop.accelerator.load_state(tmp_path / "absent")


def test_automatic_names_and_limits(store, tmp_path):
    project = {"project_dir": str(tmp_path), "automatic_checkpoint_naming": True, "total_limit": 3}
    for first in (1, 3):
        loop, run = attached(store, options={"keep_resumable": 1}, **project)
        if first > 1:
            loop.accelerator.load_state()
        for count in (first, first + 1):
            loop.train(count)
            loop.accelerator.save_state()
        run.close()
    assert {step: "optimizer.bin" in run.load(step) for step in run.steps()} == {
        1: False,
        2: False,
        3: True,
    }
    with pytest.raises(ValueError, match="keep_resumable"):
        loop.accelerator.load_state(tmp_path / "checkpoints" / "checkpoint_2")


def test_a_run_is_never_started_over_silently_and_damage_is_skipped(store, tmp_path):
    loop, run = attached(store)
    with pytest.raises(NotFoundError, match="no step below 'run/'"):
        loop.accelerator.load_state()
    loop.train(2, tmp_path)
    run.close()
    sound = files_in(store, "chunks")
    loop.train(4, tmp_path)
    run.close()
    flip(max({*files_in(store, "chunks")} - {*sound}), 0)
    loop, run = attached(store)
    with pytest.raises(ConflictError, match=r"call load_state\(\).*restart=True"):
        loop.accelerator.save_state(tmp_path / "step_9")
    with pytest.warns(UserWarning, match="skipping the checkpoint 'run/4'"):
        loop.accelerator.load_state()
    assert loop.counter.count == 2
    loop, run = attached(store, options={"restart": True})
    loop.train(2, tmp_path)
    run.close()
    assert run.steps() == [2]


def test_hooks_get_real_files_and_no_library_is_changed(store, tmp_path):
    def save(models, weights, folder):
        check()
        torch.save(weights.pop(), f"{folder}/own.pt")

    def load(models, folder):
        check()
        models.pop().load_state_dict(torch.load(f"{folder}/own.pt"))

    with unchanged_libraries("accelerate", "safetensors", "torch.serialization") as check:
        loop, _ = attached(store)
        loop.accelerator.register_save_state_pre_hook(save)
        loop.accelerator.register_load_state_pre_hook(load)
        weights = loop.train(2, tmp_path)
        assert loop.train(3) != weights
        loop.accelerator.load_state()
    assert as_bytes(loop.model) == weights
    assert "0.weight" in store.load("run/2")["own.pt"]


def test_what_would_bypass_the_store_is_refused(store, monkeypatch):
    accelerator = Accelerator(cpu=True)
    with monkeypatch.context() as patch:
        patch.setattr(accelerator.state, "distributed_type", DistributedType.DEEPSPEED)
        with pytest.raises(ValueError, match="with DeepSpeed"):
            attach(accelerator, store, "run")
    attach(accelerator, store, "run")
    with pytest.raises(ValueError, match="attached already"):
        attach(accelerator, store, "other")


def test_two_ranks(store, tmp_path):
    def job():
        weights = Loop().train(4)
        loop, run = attached(store)
        loop.train(2, tmp_path)
        run.close()
        loop, _ = attached(store, 5)
        loop.accelerator.load_state()
        return loop.accelerator.num_processes, loop.train(4) == weights

    assert on_two_ranks(job) == [(2, True)] * 2
