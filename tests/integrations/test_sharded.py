"""The trainers under FSDP2 and tensor parallelism, on two gloo ranks."""

import os
import signal
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy as StockStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

from casstore import CasStoreError, NotFoundError, Store
from casstore.checkpoints import Checkpoints
from casstore.checkpoints._distributed import RankState
from casstore.checkpoints._shards import Batches
from casstore.integrations.lightning import ModelParallelStrategy, load_from_checkpoint
from casstore.integrations.torch import StorageReader
from casstore.integrations.transformers import attach, from_pretrained
from casstore.interop import export_folder
from tests.helpers import files_in, flip
from tests.integrations import test_accelerate as loops
from tests.integrations import test_lightning as modules
from tests.integrations import test_transformers as trainers
from tests.integrations.processes import KILLED, as_bytes, forked, on_two_ranks

pytestmark = modules.pytestmark


def whole(model):
    """The weights of a model, of which this rank must hold only half."""
    state = model.state_dict()
    sharded = [each for each in state.values() if isinstance(each, DTensor)]
    held, size = (sum(count(each) for each in sharded) for count in (local_size, torch.numel))
    assert held <= 0.51 * size and size > 0.9 * sum(map(torch.numel, state.values()))
    full = {
        key: each.full_tensor() if isinstance(each, DTensor) else each
        for key, each in state.items()
    }
    return {key: each.numpy().tobytes() for key, each in full.items()}


def local_size(tensor):
    return tensor.to_local().numel()


def killed_in_mid_save(job, store, step):
    """Run a job until rank 1 dies after writing its chunks, in a save whose name has `step`."""

    def doomed():
        start, store_chunks = RankState.save_in_background, Batches.finish
        names = []

        def note(self, store, name, *more):
            names.append(name)
            return start(self, store, name, *more)

        def die(self):
            store_chunks(self)
            if step in names.pop(0) and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        RankState.save_in_background, Batches.finish = note, die
        with pytest.raises((CasStoreError, RuntimeError), match=r"rank 1 has died|peer|onnection"):
            job()

    assert on_two_ranks(doomed) == [None, KILLED]
    assert not any(step in name for name in store.names())
    assert store.gc(dry_run=True).freed_bytes > 0, "the kill did not come in mid-save"


def shard_on_the_cpu():
    """accelerate chooses FSDP only on a GPU. Otherwise it runs the same code on gloo."""
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ["FSDP_VERSION"] = "2"  # for transformers 4
    start = AcceleratorState.__init__

    def as_on_a_gpu(self, *arguments, fsdp_plugin=None, **options):
        start(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = as_on_a_gpu


def fsdp_trainer(folder, model=None, **options):
    if not dist.is_initialized():
        shard_on_the_cpu()
    fsdp = {"fsdp": "full_shard", "fsdp_config": {"sync_module_states": False}}
    model = model or trainers.llama(vocab_size=2000)
    return trainers.trainer_for(folder, model, **fsdp, **options)


def test_trainer(store, tmp_path):
    options = trainers.EVALUATED | {"save_total_limit": 3, "load_best_model_at_end": True}

    def job(seed=0):
        trainer = fsdp_trainer(tmp_path / "out", trainers.llama(seed, vocab_size=2000), **options)
        run = attach(trainer, store, "run", keep_resumable=2, deltas=True)
        trainer.add_callback(trainers.At(7, lambda: seen.append(whole(trainer.model))))
        trainer.train(run.latest is not None)
        return seen, whole(trainer.model)

    def resumed():
        ours, trainer = (
            job(1),
            fsdp_trainer(tmp_path / "stock", save_strategy="no", **trainers.EVALUATED),
        )
        trainer.add_callback(trainers.At(4, lambda: stock.append(whole(trainer.model))))
        trainer.add_callback(trainers.At(7, lambda: stock.append(whole(trainer.model))))
        stock = []
        trainer.train()
        assert ours == (stock[1:], stock[0])  # the same training, and then the best step
        return stock[0]

    seen = []
    killed_in_mid_save(job, store, "run/6")
    assert trainers.steps_of(store) == [2, 4]
    best, _ = on_two_ranks(resumed)
    assert trainers.steps_of(store) == [4, 6, 8] and os.listdir(tmp_path / "out") == []
    assert "optimizer.pt" not in store.load("run/4") and store.check().ok
    assert as_bytes(from_pretrained(AutoModelForCausalLM, store, "run/4")) == best
    export_folder(store, "run/6", tmp_path / "6")
    plain = trainers.trainer_for(tmp_path / "plain", trainers.llama(vocab_size=2000))
    plain.train(str(tmp_path / "6"))
    assert {int(state["step"]) for state in plain.optimizer.state.values()} == {8}


def test_trainer_with_adapters_and_damage(store, tmp_path):
    def trainer(name, **options):
        model = trainers.llama(hidden_size=256)
        model = peft.get_peft_model(model, peft.LoraConfig(r=128, task_type="CAUSAL_LM"))
        attach(
            trainer := fsdp_trainer(tmp_path / "out", model, max_steps=4, **options), store, name
        )
        return trainer

    class Own(trainers.Trainer):
        def _save(self, *arguments, **options):
            pass

    def job():
        (unbroken := trainer("unbroken", save_strategy="no")).train()
        trainers.interrupt(trainer("run"), 3)
        sound = {*files_in(store, "chunks")}
        dist.barrier()
        (first := trainer("run")).train(True)
        if dist.get_rank() == 0:
            for chunk in {*files_in(store, "chunks")} - sound:
                flip(chunk, 0)
        dist.barrier()
        with warnings.catch_warnings(record=True, action="always") as caught:
            (second := trainer("run")).train(True)
        assert whole(second.model) == whole(first.model) == whole(unbroken.model)
        assert dist.get_rank() or any("skipping the checkpoint 'run/4'" in str(w) for w in caught)
        with pytest.raises(ValueError, match="Own overrides _save"):
            trainer("own", cls=Own)

    on_two_ranks(job)
    saved = store.load("run/4")
    assert "adapter_config.json" in saved and "model.safetensors" not in saved
    assert all("lora_" in key for key in saved["adapter_model.safetensors"])


def test_accelerator(store, tmp_path):
    def loop(seed):
        if not dist.is_initialized():
            shard_on_the_cpu()
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
        return loops.Loop(seed, Accelerator(cpu=True, fsdp_plugin=plugin))

    def job(seed=0):
        run = attach((ours := loop(seed)).accelerator, store, "run")
        if run.latest is not None:
            ours.accelerator.load_state()
        first = ours.counter.count
        ours.train(6, tmp_path)
        run.close()
        return first, whole(ours.model)

    def resumed():
        (stock := loop(0)).train(6)
        assert job(1) == (2, whole(stock.model))
        return whole(stock.model)

    killed_in_mid_save(job, store, "run/4")
    weights, _ = on_two_ranks(resumed)

    def alone():
        AcceleratorState._reset_state(reset_partial_state=True)
        attach((single := loops.Loop(2)).accelerator, store, "run")
        single.accelerator.load_state()
        return as_bytes(single.model)

    assert forked(alone) == weights


class Sharded(modules.Net):
    def configure_model(self):
        mesh = self.device_mesh
        if mesh is None or isinstance(self.head.weight, DTensor):
            return
        if mesh["tensor_parallel"].size() > 1:
            plan = {"frozen": ColwiseParallel(), "head": RowwiseParallel()}
            parallelize_module(self, mesh["tensor_parallel"], plan)
        else:
            fully_shard(self.frozen, mesh=mesh["data_parallel"])
            fully_shard(self.head, mesh=mesh["data_parallel"])


def fit_sharded(store, folder, seed=0, *, data=2, resume="last", epochs=4):
    sizes = {"data_parallel_size": data, "tensor_parallel_size": 2 // data}
    strategy = (
        ModelParallelStrategy(store, deltas=True, **sizes) if store else StockStrategy(**sizes)
    )
    strategy.cluster_environment = LightningEnvironment()
    trainer = modules.trainer_for(None, folder, strategy=strategy, devices=2, max_epochs=epochs)
    return trainer, modules.fit(trainer, Sharded(seed), resume)


@pytest.mark.parametrize("data", [2, 1], ids=["FSDP2", "tensor parallel"])
def test_lightning(store, tmp_path, disk, data):
    def resumed():
        weights = whole(fit_sharded(None, tmp_path / "stock", data=data)[1])
        trainer, model = fit_sharded(store, tmp_path / "out", 1, data=data)
        assert (model.epochs, whole(model)) == ([2, 3], weights)
        # The other sharding restores "last", and has nothing left to train.
        _, other = fit_sharded(store, tmp_path / "out", 2, data=3 - data, epochs=3)
        trainer.test(model, torch.utils.data.DataLoader(modules.INPUTS), "best", verbose=False)
        assert other.epochs == [] and whole(model) != weights
        return whole(other), whole(model)

    killed_in_mid_save(lambda: fit_sharded(store, tmp_path / "out", data=data), store, "epoch=2")
    (last, best), _ = on_two_ranks(resumed)
    assert modules.names_in(store) == modules.files_of(tmp_path / "stock")
    assert modules.names_in(store) == modules.files_of(tmp_path / "out")
    for file, weights in (("last.ckpt", last), ("epoch=1-step=2.ckpt", best)):
        file = file.replace("step=2", f"step={4 // data}")
        assert (
            as_bytes(load_from_checkpoint(modules.Net, store, tmp_path / "out" / file)) == weights
        )


def test_lightning_continues_its_own_folders_and_shares_a_failure(store, tmp_path, disk):
    def job():
        weights = whole(fit_sharded(None, tmp_path / "stock")[1])
        fit_sharded(None, tmp_path / "out", epochs=2)
        assert whole(fit_sharded(store, tmp_path / "out", 1)[1]) == weights
        disk.is_full_for = lambda name: True
        with pytest.raises(OSError, match="No space left"):  # on both
            fit_sharded(store, tmp_path / "full")

    on_two_ranks(job)
    assert modules.files_of(tmp_path / "out") == modules.files_of(tmp_path / "stock")
    assert (tmp_path / "out" / "last.ckpt").is_file()


def test_dcp_says_how_to_get_a_step_that_only_the_mirror_has(store, tmp_path):
    Store(mirror := tmp_path / "mirror").save("run/1", {"w": torch.ones(2)})
    run = Checkpoints(store, "run", mirror=mirror)
    reader = StorageReader(store, run.name(run.latest))
    with pytest.raises(NotFoundError, match=r"mirror has this step.*run.load\(1, keys=\[\]\)"):
        reader.read_metadata()
    run.load(1, keys=[])
    assert list(reader.read_metadata().state_dict_metadata) == ["w"]
