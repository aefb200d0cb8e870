"""The side of the vLLM plug-in that needs no vLLM. `make test-vllm` tests the rest."""

import os
import sys
import tempfile
import tomllib
from importlib.metadata import EntryPoint
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from casstore import CasStoreError, CorruptError, MismatchError, NotFoundError, Store
from casstore.integrations._vllm import staging
from casstore.integrations._vllm.served import Options, ServedModel, name_in
from casstore.integrations._vllm.workers import Workers
from casstore.integrations.torch import StorageWriter
from casstore.interop import import_folder
from tests.distributed import ranks
from tests.helpers import MIB, ROOT, assert_same, files_in, run_python
from tests.serving.llama import CONFIG, EMBEDDING, HEAD, NBYTES, save_damaged_step, save_run, steps
from tests.storage.places import InDirectory


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(staging, "BATCH_BYTES", 2 * MIB)


def serve(store, name, *groups, staged=True, config=CONFIG, **options):
    options = Options.parse({"store": store.location, "name": name, **options})
    return ServedModel(options, config, Workers(*groups), staged=staged)


def assert_serves(served, weights):
    assert_same(dict(served.weights()), weights)


@pytest.mark.parametrize("staged", [False, True])
def test_a_load_gives_the_weights_under_their_checkpoint_names(store, small_batches, staged):
    [weights] = steps(1)
    compiled = {f"_orig_mod.{name}": torch.nn.Parameter(each) for name, each in weights.items()}
    store.save("run/7", {"nets": {"policy": compiled, "critic": {"w": torch.ones(1)}}})
    served = serve(store, "run/latest", staged=staged, key=["nets", "policy"])
    assert served.name == "run/7"
    assert_serves(served, weights)


def test_a_stored_folder_is_served_unless_it_is_an_adapter(store, tmp_path):
    [weights] = steps(1)
    for stem in ("model", "adapter_model"):
        (folder := tmp_path / stem).mkdir()
        save_file(weights, folder / f"{stem}.safetensors")
        import_folder(store, stem, folder)
    assert_same(dict(sorted(serve(store, "model").weights())), dict(sorted(weights.items())))
    with pytest.raises(CasStoreError, match="--lora-modules"):
        serve(store, "adapter_model")


def test_a_step_moves_under_one_percent_even_when_patches_merge(store, bucket, proxy, monkeypatch):
    monkeypatch.setenv("CASSTORE_CACHE_BYTES", "0")  # as for a model that is larger than the cache
    weights, remote = list(steps(19)), Store(bucket.location)
    save_run(store, weights)
    for step in range(15, 19):
        store.push(remote, f"run/{step}")
    proxy.log.clear()
    served = serve(remote, "run/15")
    assert proxy.moved() > NBYTES
    for step in range(16, 19):
        changed = sum((weights[step][k] != v).sum() for k, v in weights[step - 1].items())
        assert changed > 0.008 * NBYTES / 2
        proxy.log.clear()
        served.advance(f"run/{step}")
        assert_serves(served, weights[step])
        assert 0 < proxy.moved() < NBYTES / 100
    served.advance("run/15")
    assert_serves(served, weights[15])


def test_a_step_that_is_damaged_or_does_not_fit_changes_nothing(store, small_batches):
    first, second = steps(2)
    save_run(store, [first])
    served = serve(store, "run/0")
    save_damaged_step(store, InDirectory(store.location), second, 1)
    store.save("narrow", second | {HEAD: second[HEAD][:, :8]})
    store.save("short", {name: each for name, each in second.items() if "1.mlp.up" not in name})
    store.save("integers", second | {HEAD: second[HEAD].to(torch.int8)})
    for name, error, text in [
        ("run/1", CorruptError, "'run/1' is damaged"),
        ("run/2", NotFoundError, "no value named 'run/2'"),
        ("narrow", MismatchError, r"lm_head.weight is float\[2000, 8\], but float\[2000, 256\]"),
        ("short", MismatchError, "up_proj.weight is missing"),
        ("integers", MismatchError, "lm_head.weight is int8"),
    ]:
        with pytest.raises(error, match=text):
            served.advance(name)
        assert served.name == "run/0"
        assert_serves(served, first)
    store.save("wider", wider := {name: each.float() for name, each in second.items()})
    served.advance("wider")
    assert_serves(served, wider)


def test_a_staged_step_outlives_its_pruning_and_a_damaged_copy_is_not_served(store, tmp_path):
    save_run(store, weights := list(steps(1)))
    (folder := tmp_path / "staging").mkdir()
    served = serve(store, "run/0", staging_dir=folder)
    assert list(folder.iterdir()) == []
    os.pwrite(served._staging._file.fd, b"rot", NBYTES // 2)
    assert_serves(served, weights[0])
    served.advance("run/0")
    for path in files_in(store, "chunks"):
        path.unlink()
    assert_serves(served, weights[0])


def test_a_head_that_the_config_ties_must_equal_the_embedding(store):
    [weights], tied = steps(1), CONFIG | {"tie_word_embeddings": True}
    store.save_many({"untied": weights, "tied": weights | {HEAD: weights[EMBEDDING]}})
    assert weights.keys() - dict(serve(store, "tied", config=tied).weights()).keys() == {HEAD}
    with pytest.raises(MismatchError, match="--hf-overrides"):
        serve(store, "untied", config=tied)


def test_memory_holds_a_batch_and_not_the_model(store):
    store.save("m", {f"{n}.weight": torch.full((MIB,), n, dtype=torch.int32) for n in range(40)})
    code = """
        import resource, sys
        from casstore.integrations._vllm import served, staging, workers

        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

        staging.BATCH_BYTES, before = 8 << 20, peak()
        for staged in (False, True):
            options = served.Options(sys.argv[1], "m")
            model = served.ServedModel(options, {}, workers.Workers(), staged=staged)
            assert [each[-1].item() for _, each in model.weights()] == list(range(40))
        print(peak() - before)
    """
    assert int(run_python(code, store.location).stdout) < 80 * MIB


def follow_together(store, folders):
    """Ranks 0 and 1 share a host. The columns of each step are sharded over all three."""
    staging.BATCH_BYTES, tempfile.tempdir = 2 * MIB, str(folders[dist.get_rank() // 2])
    first, second, third = steps(3)
    for step, weights in enumerate((first, second)):
        shards = ranks.sharded(weights, {EMBEDDING: 1, HEAD: 1})
        writer = StorageWriter(store, f"run/{step}", base="run/0" if step else None)
        dcp.save({"model": shards}, storage_writer=writer)
    with patch.object(staging, "write_all", wraps=staging.write_all) as write_all:
        served = serve(store, "run/0", dist.group.WORLD)
    assert_serves(served, first)

    ranks.pause()  # the test removes the chunks of step 0, so only its patches can give step 1
    served.advance("run/1")
    assert_serves(served, second)

    ranks.save({"model": third}, store, "run/2")
    full = OSError(28, "No space left on device") if dist.get_rank() == 2 else None
    with (
        patch.object(staging, "write_all", side_effect=full),
        pytest.raises((OSError, CasStoreError), match="No space left"),
    ):
        served.advance("run/2")
    return served.name, sum(len(call.args[1][0]) for call in write_all.call_args_list)


def test_workers_share_a_copy_follow_sharded_steps_and_fail_together(store, tmp_path):
    folders = [tempfile.mkdtemp(dir=tmp_path) for _ in range(2)]
    with ranks.Job(3, follow_together, store, folders) as job:
        job.expect("paused")
        base = {chunk.digest for chunk in store._repository.find("run/0").chunks}
        for path in files_in(store, "chunks"):
            if path.name in base:
                path.unlink()
        job.resume()
        names, written = zip(*job.expect("returned"), strict=True)
    assert names == ("run/1",) * 3
    assert written[0] + written[1] == written[2] == NBYTES and min(written) > 0
    assert [os.listdir(folder) for folder in folders] == [[], []]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, ValueError),
        ({"store": "s"}, ValueError),
        ({"store": "s", "name": "n", "step": 1}, ValueError),
        ({"store": "s", "name": 300}, TypeError),
    ],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(error, match="casstore"):
        Options.parse(options)
    with pytest.raises(ValueError, match="names a step"):
        name_in(options)


def test_the_entry_point_does_not_break_a_vllm_that_lacks_the_interfaces(monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [target] = project["entry-points"]["vllm.general_plugins"].values()
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.warns(RuntimeWarning, match="needs vLLM"):
        EntryPoint("casstore", target, "vllm.general_plugins").load()()
