"""The plug-in in the official `vllm` package, on a CPU. Only `make test-vllm` collects this file.

vLLM's wheel has no kernels for a CPU, so these tests build a model as a worker does, and compare
its parameters. They do not generate.
"""

import json
import os
import tempfile
from contextlib import contextmanager

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.platforms import current_platform

from casstore import CasStoreError, CorruptError, MismatchError, Store, UnsupportedValueError
from casstore.integrations._vllm import staging
from casstore.interop import export_model
from tests.distributed import ranks
from tests.helpers import assert_same
from tests.serving.llama import CONFIG, EMBEDDING, HEAD, NBYTES, save_damaged_step, save_run, steps
from tests.storage.places import InDirectory

type(current_platform).check_and_update_config = lambda *_: None  # it wants triton-cpu
torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda: None  # they want a GPU

UPDATED = {"weight_transfer_config": {"backend": "casstore"}}
TIED = CONFIG | {"tie_word_embeddings": True}


class Worker:
    """Makes the calls that vLLM's worker makes to load and update a model."""

    def __init__(self, folder, store=None, name=None, **arguments):
        if store is not None:
            options = {"store": store.location, "name": name}
            arguments |= {"load_format": "casstore", "model_loader_extra_config": options}
        arguments = EngineArgs(
            str(folder), skip_tokenizer_init=True, enforce_eager=True, **arguments
        )
        self.config = arguments.create_engine_config()
        parallel = self.config.parallel_config
        with set_current_vllm_config(self.config):
            if dist.is_initialized():
                init_distributed_environment(dist.get_world_size(), dist.get_rank(), backend="gloo")
            else:
                init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/group", 0, "gloo")
            destroy_model_parallel()
            initialize_model_parallel(
                parallel.tensor_parallel_size, parallel.pipeline_parallel_size
            )
            self.model = get_model(vllm_config=self.config)
        if (transfer := self.config.weight_transfer_config) is not None:
            self.engine = WeightTransferEngineFactory.create_engine(
                transfer, self.config, torch.device("cpu"), self.model
            )

    def init(self, **info):
        self.engine.init_transfer_engine(self.engine.parse_init_info(info))

    def update(self, name):
        with set_current_vllm_config(self.config):
            self.engine.start_weight_update()
            self.engine.update_weights({"name": name})
            self.engine.finish_weight_update()

    def reload(self, path=None):
        with set_current_vllm_config(self.config):
            reload_weights(self.config, self.model, None, path and str(path), True)

    def parameters(self):
        return {name: each.detach().clone() for name, each in sorted(self.model.named_parameters())}

    @contextmanager
    def unchanged_by(self, error, text):
        before = self.parameters()
        with pytest.raises(error, match=text):
            yield
        assert_same(self.parameters(), before)


def config_folder(parent, config=CONFIG):
    (folder := parent / "config").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def exported(store, name, config=CONFIG):
    export_model(store, name, path := f"{tempfile.mkdtemp()}/model", config=config)
    return path


def by_default_loader(store, name, config=CONFIG, **arguments):
    return Worker(exported(store, name, config), dtype="bfloat16", **arguments).parameters()


@pytest.fixture(autouse=True)
def _own_temporary_files(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))


def test_a_load_equals_that_of_the_exported_folder(place, tmp_path):
    save_run(store := Store(place.location), steps(3))
    worker = Worker(config_folder(tmp_path), store, "run/latest")
    assert_same(worker.parameters(), by_default_loader(store, "run/2"))


def test_a_compiled_fp32_model_is_renamed_and_cast(store, tmp_path):
    [weights] = steps(1)
    store.save("m", {"model": {f"_orig_mod.{k}": v.float() * 1.001 for k, v in weights.items()}})
    worker = Worker(config_folder(tmp_path), store, "m")
    assert_same(worker.parameters(), by_default_loader(store, "m"))


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_updates_move_only_patches(bucket, proxy, another_host, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    monkeypatch.setenv("CASSTORE_CACHE_BYTES", "0")
    save_run(store := Store(bucket.location), steps(4))
    another_host()
    worker = Worker(config_folder(tmp_path), store, "run/0", **UPDATED)
    assert_same(worker.parameters(), by_default_loader(store, "run/0"))
    addresses = [each.data_ptr() for each in worker.model.parameters()]
    worker.init()
    for name in ("run/1", "run/2", "run/latest"):
        proxy.log.clear()
        worker.update(name)
        assert 0 < proxy.moved() < NBYTES / 100
        assert_same(worker.parameters(), by_default_loader(store, name))
    worker.update("run/1")
    assert_same(worker.parameters(), by_default_loader(store, "run/1"))
    assert [each.data_ptr() for each in worker.model.parameters()] == addresses  # for CUDA graphs


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_bad_step_leaves_the_model_as_it_was(place, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    monkeypatch.setattr(staging, "BATCH_BYTES", 1 << 20)
    first, second, third = steps(3)
    save_run(store := Store(place.location), [first])
    save_damaged_step(store, place, second, 1)
    store.save("short", {"model": {k: v for k, v in third.items() if "1.mlp.up" not in k}})
    store.save("good", {"model": third}, base="run/0")
    monkeypatch.setenv("CASSTORE_CACHE_DIR", str(tmp_path / "server"))
    worker = Worker(config_folder(tmp_path), store, "run/0", **UPDATED)
    with worker.unchanged_by(CorruptError, "'run/1' is damaged"):
        worker.update("run/1")
    with worker.unchanged_by(MismatchError, "up_proj.weight is missing"):
        worker.update("short")
    worker.update("good")
    worker.model.secondary_weights = ["elsewhere"]
    with worker.unchanged_by(UnsupportedValueError, "several sources"):
        worker.update("run/0")
    assert_same(worker.parameters(), by_default_loader(store, "good"))


@pytest.mark.parametrize("part", ["self_attn.o_proj", "self_attn.k_proj", "input_layernorm"])
def test_a_load_refuses_a_step_that_lacks_a_weight(store, tmp_path, part):
    [weights] = steps(1)
    del weights[f"model.layers.1.{part}.weight"]
    store.save("m", weights)
    with pytest.raises((MismatchError, ValueError), match="model.layers.1"):
        Worker(config_folder(tmp_path), store, "m")


@pytest.mark.parametrize("start", ["config alone", "config and files", "default loader"])
def test_tied_weights(store, tmp_path, start):
    """vLLM unties the embeddings if the files beside the config have a head, and may tie again."""
    folder, (first, second) = config_folder(tmp_path, TIED), steps(2)
    tied = [each | {HEAD: each[EMBEDDING].clone()} for each in (first, second)]
    save_run(store, [*tied, second])
    if start != "config alone":
        save_file(tied[0], folder / "model.safetensors")
    if start == "default loader":
        (worker := Worker(folder, **UPDATED)).init(store=store.location, name="run/0")
    else:
        worker = Worker(folder, store, "run/0", **UPDATED)
    assert_same(worker.parameters(), by_default_loader(store, "run/0", TIED))
    worker.update("run/1")
    assert_same(worker.parameters(), by_default_loader(store, "run/1", TIED))
    with worker.unchanged_by(MismatchError, "--hf-overrides"):
        worker.update("run/2")
    untied = Worker(folder, store, "run/2", hf_overrides={"tie_word_embeddings": False})
    assert_same(untied.parameters(), by_default_loader(store, "run/2", TIED))


def test_a_model_from_another_loader_can_follow_a_run(store, tmp_path):
    save_run(store, steps(2))
    worker = Worker(exported(store, "run/0"), **UPDATED)
    with worker.unchanged_by(ValueError, "init_weight_transfer_engine"):
        worker.update("run/1")
    worker.init(store=store.location, name="run/0")
    worker.update("run/1")
    assert_same(worker.parameters(), by_default_loader(store, "run/1"))


def test_a_reload_gives_the_current_step_or_the_given_folder(store, tmp_path):
    save_run(store, steps(3))
    worker = Worker(config_folder(tmp_path), store, "run/0", **UPDATED)
    worker.update("run/1")
    worker.engine.shutdown()
    for each in worker.model.parameters():  # as after a sleep
        each.data.zero_()
    worker.reload()
    assert_same(worker.parameters(), by_default_loader(store, "run/1"))
    worker.reload(exported(store, "run/2"))
    assert_same(worker.parameters(), by_default_loader(store, "run/2"))


def test_a_draft_model_has_its_own_weights_unless_it_has_the_targets_path(store, tmp_path):
    save_run(store, steps(2))
    worker = Worker(folder := config_folder(tmp_path), store, "run/0")
    for step, path in enumerate((folder, exported(store, "run/1"))):
        draft = ModelConfig(str(path), runner="draft", skip_tokenizer_init=True)
        with set_current_vllm_config(worker.config):
            model = get_model(vllm_config=worker.config, model_config=draft, prefix=f"draft{step}")
        assert_same(model.lm_head.weight.data[:2000], store.load(f"run/{step}")["model"][HEAD])


def follow_in_parallel(folder, store, kind):
    staging.BATCH_BYTES = 1 << 20
    size = {f"{kind}_parallel_size": 2}
    expected = [by_default_loader(store, name, **size) for name in ("run/0", "run/1")]
    worker = Worker(folder, store, "run/0", **UPDATED, **size)
    assert_same(worker.parameters(), expected[0])
    with worker.unchanged_by(CasStoreError, "'run/2' is damaged"):
        worker.update("run/2")
    worker.update("run/1")
    assert_same(worker.parameters(), expected[1])
    return sum(each.nbytes for each in worker.model.parameters())


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_two_workers(store, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("TMPDIR", tempfile.gettempdir())
    *good, bad = steps(3)
    save_run(store, good)
    save_damaged_step(store, InDirectory(store.location), bad, 2)
    sizes = ranks.run(2, follow_in_parallel, config_folder(tmp_path), store, kind)
    assert max(sizes) < 0.6 * NBYTES
