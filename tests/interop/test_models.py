"""`export_model`, checked by loading its folders with transformers."""

import json
import os
import re
import threading
import tracemalloc

import anyio
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

from casstore import (
    AsyncStore,
    CorruptError,
    FormatError,
    MismatchError,
    NotFoundError,
    UnsupportedValueError,
)
from casstore._runtime import files
from casstore.checkpoints import Checkpoints
from casstore.cli import main
from casstore.integrations.transformers import attach, from_pretrained
from casstore.interop import (
    _model_export,
    export_file,
    export_folder,
    export_model,
    export_model_async,
    import_file,
    import_folder,
)
from tests.helpers import MIB, assert_same, files_in, flip, run_python, weights
from tests.interop.test_folders import contents
from tests.interop.test_import import by_key

CONFIG = {"model_type": "custom"}
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}


def llama(tied=True, **sizes):
    sizes = SIZES | {"num_hidden_layers": 2} | sizes
    return LlamaForCausalLM(LlamaConfig(tie_word_embeddings=tied, **sizes))


def tokenizer(word="cat"):
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"?": 0, word: 1}, "?")))


def assert_opens_as(folder, model):
    loaded, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    assert_same(by_key(loaded.state_dict()), by_key(model.state_dict()))


def tensors_of(folder):
    shards = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return by_key({key: tensor for shard in shards for key, tensor in shard.items()})


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def train(model, store, name, tmp_path, **options):
    options |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_steps": 1}
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}]
    trainer = Trainer(
        model,
        TrainingArguments(str(tmp_path / "trainer"), max_steps=2, **options),
        train_dataset=data,
        eval_dataset=data,
        data_collator=torch.utils.data.default_collate,
        processing_class=tokenizer(),
    )
    attach(trainer, store, name)
    trainer.train()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "served" / "model"


@pytest.fixture
def ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield torch.nn.parallel.DistributedDataParallel
    dist.destroy_process_group()


@pytest.mark.parametrize("tied", [True, False])
def test_a_plain_loops_step_in_shards(any_store, small_chunks, out, monkeypatch, tied):
    monkeypatch.setattr(_model_export, "_SHARD_BYTES", 10_000)
    optimizer = torch.optim.Adam((model := llama(tied)).parameters())
    with Checkpoints(any_store, "run", deltas=True) as run:
        for step in (9, 10):
            model(tokens := torch.arange(8)[None], labels=tokens).loss.backward()
            optimizer.step()
            state = {"net": model.state_dict(), "optimizer": optimizer.state_dict()}
            run.save(step, state | {"rng": torch.get_rng_state(), "step": step})
    assert export_model(any_store, "run/latest", out, config=[model, tokenizer()]) == "run/10"
    assert_opens_as(out, model)
    assert AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("cat") == 1
    assert ("lm_head.weight" in tensors_of(out)) != tied
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in model.parameters())
    shards = set(index["weight_map"].values())
    assert len(shards) > 2
    for shard in shards:
        with safetensors.safe_open(out / shard, "pt") as file:
            assert file.metadata() == {"format": "pt"}
            assert sum(file.get_tensor(key).nbytes for key in file.offset_keys()) <= 10_000


def test_the_prefixes_of_wrappers(store, out, ddp):
    model, inner = llama(), llama()
    inner.load_state_dict(model.state_dict())
    inner.model.layers[0] = torch.compile(checkpoint_wrapper(inner.model.layers[0]))
    holder = torch.nn.ModuleDict({"policy": model})
    for wrapped in (torch.compile(ddp(model)), ddp(torch.compile(model)), inner, ddp(holder)):
        assert wrapped.state_dict().keys() != model.state_dict().keys()
        store.save("step", {"state": {"model": wrapped.state_dict()}})
        config = model if wrapped.state_dict().keys() != inner.state_dict().keys() else inner
        export_model(store, "step", out, config=torch.compile(config), replace=True)
        assert_opens_as(out, model)


def test_a_module_beside_others_and_in_lightning(store, out):
    both = torch.nn.ModuleDict({"actor": (model := llama()), "critic": torch.nn.Linear(2, 1)})
    store.save("rl", {"model": both.state_dict(), "config": model.config.to_dict()})
    with pytest.raises(MismatchError, match="--key model/actor"):
        export_model(store, "rl", out)
    assert main(["export", store.location, "rl", str(out), "--model", "--key", "model/actor"]) == 0
    assert_opens_as(out, model)
    assert config_of(out)["architectures"] == ["LlamaForCausalLM"]
    with pytest.raises(NotFoundError, match="no key or module 'other'"):
        export_model(store, "rl", out, key=("model", "other"), replace=True)
    state = {"net.body.weight": torch.ones(1), "net.head.weight": torch.ones(1)}
    store.save("fit", {"state_dict": state, "pytorch-lightning_version": "2.6"})
    export_model(store, "fit", out, config=CONFIG, replace=True)
    assert list(tensors_of(out)) == ["body.weight", "head.weight"]


def test_an_outer_module_stays_only_if_the_models_class_has_it(store, out):
    state = {"net.bert.weight": torch.ones(1), "net.classifier.weight": torch.ones(1)}
    store.save("loop", state)
    export_model(store, "loop", out, config=CONFIG)
    assert list(tensors_of(out)) == ["bert.weight", "classifier.weight"]
    safetensors.torch.save_file(state, out / "model.safetensors")
    (out / "model.safetensors.index.json").unlink()
    import_folder(store, "folder", out)
    export_model(store, "folder", out, replace=True)
    assert list(tensors_of(out)) == list(state)


def test_optimizer_state_among_the_weights_is_left_out(store, out):
    state, moments = (model := llama()).state_dict(), {"state": {0: {"exp_avg": torch.ones(1)}}}
    store.save("mixed", state | {"optimizer": moments, "step": 1})
    export_model(store, "mixed", out, config=model)
    assert_opens_as(out, model)
    store.save("flat", {f"model.{k}": v for k, v in state.items()} | {"optim.0": torch.ones(1)})
    with pytest.raises(MismatchError, match=r"key=\('model',\)"):
        export_model(store, "flat", out, config=model, replace=True)
    export_model(store, "flat", out, key=("model",), config=model, replace=True)
    assert_opens_as(out, model)


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 1)])
def test_best_is_the_runs_own_best(store, out, mode, best):
    with Checkpoints(store, "run", metric="loss", mode=mode) as run:
        for step, loss in enumerate([torch.nan, 3, 1, 2, 0]):
            run.save(step, {"model": torch.nn.Linear(1, 1)}, {"loss": loss})
        run.rewind(3)
    assert export_model(store, "run/best", out, config=CONFIG) == f"run/{best}"


def test_a_trainers_steps(store, out, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    train(model := llama(), store, "run", tmp_path, greater_is_better=True, **options)
    assert export_model(store, "run/latest", out) == "run/2"
    assert_opens_as(out, model)
    assert AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("cat") == 1
    assert sorted(os.listdir(out)) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert export_model(store, "run/best", out, config=tokenizer("dog"), replace=True) == "run/1"
    assert_opens_as(out, from_pretrained(LlamaForCausalLM, store, "run/1"))
    assert AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("dog") == 1
    with store.writer("less", source="run/2") as writer:
        del writer["optimizer.pt"], writer["model.safetensors"]
    export_folder(store, "less", tmp_path / "less")
    assert {"optimizer.pt", "scheduler.pt"} & {*os.listdir(tmp_path / "less")} == {"scheduler.pt"}


def test_an_adapter_comes_with_its_stored_base(store, out, tmp_path):
    llama(tied=False).save_pretrained(tmp_path / "base")
    import_folder(store, "base", tmp_path / "base")
    lora = LoraConfig(modules_to_save=["lm_head"])
    model = get_peft_model(from_pretrained(LlamaForCausalLM, store, "base"), lora)
    train(model, store, "lora", tmp_path, learning_rate=0.1)
    with pytest.warns(RuntimeWarning, match="base model of this adapter is 'base'.*--model"):
        export_folder(store, "lora/2", tmp_path / "folder")
    export_model(store, "lora/2", out)
    served, tokens = AutoModelForCausalLM.from_pretrained(out), torch.arange(8)[None]
    assert torch.equal(served(tokens).logits, model.eval()(tokens).logits)
    store.save("unmerged", model.state_dict())
    with pytest.raises(UnsupportedValueError, match="merge_and_unload"):
        export_model(store, "unmerged", tmp_path / "other", config="base")
    store.delete("base")
    with pytest.raises(NotFoundError, match="base model, 'base'"):
        export_model(store, "lora/2", out, replace=True)


def test_an_imported_folder_and_every_source_of_a_config(store, out, tmp_path):
    (model := llama()).save_pretrained(base := tmp_path / "base", max_shard_size=10_000)
    tokenizer().save_pretrained(base)
    (base / "secrets.json").write_text("{}")
    import_folder(store, "base", base)
    store.save("weights", model.state_dict())
    text = (base / "config.json").read_text()
    store.save("text", {"model": model.state_dict(), "config.json": text})
    store.save("options", {"model": model.state_dict(), "config": {"lr": 0.1}, "a.bin": b"1"})
    (tmp_path / "windows.json").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    sources = [("base", None), ("weights", "base"), ("weights", base), ("text", None)]
    sources += [("options", each) for each in (tmp_path / "windows.json", model.config)]
    for at, (name, config) in enumerate(sources):
        export_model(store, name, out, config=config, replace=True)
        assert_opens_as(out, model)
        assert (out / "tokenizer.json").exists() == (at < 3)
        assert not (out / "secrets.json").exists()
    for config, error, message in (
        (None, FormatError, "has no config.json.*pass config="),
        ("org/model", NotFoundError, "neither a path nor a name.*snapshot_download"),
        (store.location, FormatError, "no config.json and no tokenizer"),
        (base / "model-00001-of-00003.safetensors", FormatError, "not valid JSON"),
        (5, TypeError, "not a int"),
    ):
        with pytest.raises(error, match=message):
            export_model(store, "options", tmp_path / "other", config=config)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_folder_without_all_its_weights_is_refused(store, out, tmp_path):
    llama().save_pretrained(base := tmp_path / "base", max_shard_size=10_000)
    shard = sorted(base.glob("*.safetensors"))[0]
    for damage, message in (
        (lambda: shard.write_bytes(shard.read_bytes()[:-1]), "is damaged"),
        (lambda: shard.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (shard.unlink, "which is missing"),
        ((base / "model.safetensors.index.json").unlink, "only 2 of 3 shards"),
        (lambda: torch.save(llama().state_dict(), base / "pytorch_model.bin"), "import_file"),
    ):
        damage()
        import_folder(store, "base", base)
        with pytest.raises(FormatError, match=message):
            export_model(store, "base", out)
    import_file(store, "weights", base)
    export_model(store, "weights", out, config="base")
    assert len(tensors_of(out)) == len(llama().state_dict()) - 1


def test_the_config_follows_the_weights(store, out):
    config = llama(dtype="bfloat16").config
    store.save("untied", (untied := llama(tied=False)).state_dict())
    export_model(store, "untied", out, config=config)
    assert (config_of(out)["tie_word_embeddings"], config_of(out)["dtype"]) == (False, "float32")
    assert_opens_as(out, untied)
    store.save("tied", (tied := llama()).state_dict())
    export_model(store, "tied", out, config=untied, replace=True)
    assert_opens_as(out, tied)
    silent = {k: v for k, v in config.to_dict().items() if k != "tie_word_embeddings"}
    for version, has_head in (("4.57.0", False), (None, True)):
        given = silent | {"transformers_version": version}
        export_model(store, "tied", out, config=given, replace=True)
        assert ("lm_head.weight" in tensors_of(out)) == has_head
        assert_opens_as(out, tied)


def test_a_config_that_does_not_fit_is_refused(store, out):
    store.save("step", dict(llama().named_parameters()))
    for other, message in (
        (llama(num_hidden_layers=3), "3 layers, and the weights have 2"),
        (llama(num_hidden_layers=1), "1 layers, and the weights have 2"),
        (llama(vocab_size=60), "vocab_size is 60, and the weights have 64"),
        (llama(tied=False), "needs an lm_head.weight"),
    ):
        with pytest.raises(MismatchError, match=message):
            export_model(store, "step", out, config=other)
    untied = llama(tied=False)
    for frozen, message in (("embed", "needs an embedding"), ("layers", "the weights have 0")):
        store.save("step", {k: v for k, v in untied.state_dict().items() if frozen not in k})
        with pytest.raises(MismatchError, match=message):
            export_model(store, "step", out, config=untied)
    store.save("step", untied.state_dict())
    with pytest.raises(MismatchError, match="needs an lm_head"):
        export_model(store, "step", out, key="model", config=untied)
    assert not out.parent.exists()


def test_a_step_that_does_not_show_its_model(store, out):
    state = {"fc.weight": torch.ones(2)}
    for value, message in (
        ({"run": {"actor": state, "critic": state}}, "among run/actor, run/critic"),
        ({"model": state, "lm_head": {"weight": torch.ones(2)}}, "among model, lm_head"),
        ({"optimizer": state, "step": 3}, "no model's weights"),
        (torch.ones(2), "no named weights"),
        ({"fc.weight": torch.eye(2).to_sparse()}, "safetensors has no"),
        (state | {"_orig_mod.fc.weight": torch.zeros(2)}, "with and without a prefix"),
    ):
        store.save("step", value)
        with pytest.raises(UnsupportedValueError, match=message):
            export_model(store, "step", out, config=CONFIG)
    store.save("step", {"model": state, "ema": {"fc.weight": torch.zeros(2)}})
    for key, value in ((None, 1), ("ema", 0)):
        export_model(store, "step", out, key=key, config=CONFIG, replace=True)
        assert tensors_of(out)["fc.weight"].tolist() == [value] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, "fp16", np.float32, "float64"])
def test_a_cast_rounds_as_torch_does(store, small_chunks, out, dtype):
    halfway = torch.arange(0x3F80_0000, 0x3F88_0000, 0x800, dtype=torch.int32).view(torch.float32)
    special = torch.tensor([-torch.inf, -0.0, 1e-40, 6e-8, 65280.0])
    values = torch.cat([torch.from_numpy(weights(5000)), halfway, special])
    state = {name: values.to(getattr(torch, name)) for name in _model_export.FLOATS}
    kept = {"count": torch.tensor(70_001), "fp8": values[:9].to(torch.float8_e4m3fn)}
    store.save("step", state | kept)
    export_model(store, "step", out, config=CONFIG | {"torch_dtype": "float32"}, dtype=dtype)
    wanted = getattr(torch, config_of(out)["torch_dtype"])
    assert wanted == {"fp16": torch.half, np.float32: torch.float, "float64": torch.double}.get(
        dtype, dtype
    )
    assert_same(tensors_of(out), by_key({k: v.to(wanted) for k, v in state.items()} | kept))


def test_a_cast_that_would_spoil_the_weights(store, out):
    store.save("step", {"weight": torch.tensor([torch.nan, 1e5])})
    with pytest.raises(UnsupportedValueError, match="'weight' to float16: its value 100000 "):
        export_model(store, "step", out, config=CONFIG, dtype="float16")
    quantized = {"quantization_config": {"quant_method": "fp8"}}
    with pytest.raises(MismatchError, match="weights are not quantized"):
        export_model(store, "step", out, config=quantized)
    store.save("step", {"weight": torch.ones(2).to(torch.float8_e4m3fn), "scale": torch.ones(1)})
    with pytest.raises(UnsupportedValueError, match="is quantized"):
        export_model(store, "step", out, config=quantized, dtype="bf16")
    with pytest.raises(ValueError, match="dtype must be one of"):
        export_model(store, "step", out, config=CONFIG, dtype="int8")
    assert os.listdir(out.parent) == []


def test_a_tied_head_that_was_not_saved(store, out):
    store.save("step", dict((model := llama()).named_parameters()))
    export_model(store, "step", out, config=model.config)
    assert config_of(out)["architectures"] == ["LlamaForCausalLM"]
    assert_opens_as(out, model)


def test_it_needs_neither_torch_nor_transformers(store, out):
    store.save("step", (model := llama()).state_dict())
    store.save("config", {"config.json": model.config.to_json_string()})
    run_python(
        """
        import sys
        sys.modules["torch"] = sys.modules["transformers"] = None
        import casstore.interop
        store = casstore.Store(sys.argv[1])
        casstore.interop.export_model(store, "step", sys.argv[2], config="config", dtype="bf16")
        """,
        store.location,
        out,
    )
    assert_opens_as(out, model.bfloat16())


def test_memory_does_not_grow_with_a_tensor(store, out):
    store.save("step", {"weight": np.arange(12 * MIB, dtype=np.float64)})
    tracemalloc.start()
    try:
        export_model(store, "step", out, config=CONFIG, dtype="bfloat16")
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_replaced_whole_or_not_at_all(store, out, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(files, "exchange", lambda *_: False)
    store.save("old", {"weight": torch.ones(2)})
    store.save("new", {"weight": weights(100_000)})
    export_model(store, "old", out, config=[CONFIG, tokenizer()])
    before = contents(out)
    with pytest.raises(FileExistsError, match="replace=True"):
        export_model(store, "new", out, config=CONFIG)
    flip(files_in(store, "chunks")[0], 0)
    with pytest.raises(CorruptError):
        export_model(store, "new", out, config=CONFIG, replace=True)
    assert (contents(out), os.listdir(out.parent)) == (before, ["model"])
    store.save("new", {"weight": weights(100_000)})
    export_model(store, "new", out, config=out / "config.json", replace=True)
    assert tensors_of(out)["weight"].shape == (100_000,)
    assert (len(os.listdir(out)), os.listdir(out.parent)) == (3, ["model"])


def test_a_reader_always_finds_a_folder_that_is_being_replaced(store, out):
    store.save("step", {"weight": torch.ones(2)})
    export_model(store, "step", out, config=CONFIG)

    def replace():
        for _ in range(20):
            export_model(store, "step", out, config=CONFIG, replace=True)

    (thread := threading.Thread(target=replace)).start()
    seen = set()
    while thread.is_alive():
        seen.add(out.is_dir())
    assert seen == {True}


def test_replace_spares_the_store_and_the_working_directory(store, out, tmp_path, monkeypatch):
    store.save("step", {"weight": weights(100_000)})
    (out / "code").mkdir(parents=True)
    monkeypatch.chdir(out / "code")
    for path in (tmp_path, store.location, f"{store.location}/chunks", ".."):
        with pytest.raises(ValueError, match="holds the (store|working directory)"):
            export_model(store, "step", path, config=CONFIG, replace=True)
    assert store.check().ok


@pytest.mark.anyio
async def test_the_async_form_and_its_cancellation(store, small_chunks, out):
    store.save("step", {"weight": weights(100_000)})
    started, cancelled = threading.Event(), threading.Event()

    def pause(*_):
        started.set()
        cancelled.wait(10)

    async with AsyncStore(store.location) as same:
        async with anyio.create_task_group() as group:
            group.start_soon(
                lambda: export_model_async(same, "step", out, config=CONFIG, progress=pause)
            )
            await anyio.to_thread.run_sync(started.wait)
            group.cancel_scope.cancel()
            threading.Timer(0.2, cancelled.set).start()
        assert os.listdir(out.parent) == []
        assert await export_model_async(same, "step", out, config=CONFIG, dtype="bf16") == "step"
    assert tensors_of(out)["weight"].dtype == torch.bfloat16


def test_latest_follows_the_history_and_a_real_name_comes_first(store, out, tmp_path):
    with Checkpoints(store, "a/run") as run:
        for step in (1, 2, 3):
            run.save(step, {"weight": torch.tensor(step)}, {"loss": step})
        run.rewind(2)
    export_file(store, "a/run/latest", tmp_path / "w.npz")
    assert np.load(tmp_path / "w.npz")["weight"] == 2
    for name, message in (("a/run/best", "no metric= to rank by"), ("b/latest", "has no steps")):
        with pytest.raises(NotFoundError, match=message):
            export_model(store, name, out, config=CONFIG)
    store.copy("a/run/1", "a/run/best")
    assert export_model(store, "a/run/best", out, config=CONFIG) == "a/run/best"


def test_the_command(store, tmp_path, capsys, monkeypatch):
    def run(line, status=0):
        try:
            assert main(f"export store {line}".split()) == status
        except SystemExit as exit:
            assert exit.code == status
        return "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    (model := llama()).config.save_pretrained("settings")
    tokenizer().save_pretrained("words")
    store.save("run/7", {"nets": [{"a/b": model.state_dict()}, {"c.weight": torch.ones(1)}]})
    assert "--model" in run("run/latest out", 1)
    assert "among nets/0, nets/1" in run("run/latest out --model", 1)
    assert "no tokenizer" in run("run/7 bare --model --key nets/0/a/b --config settings")
    line = "run/latest out --model --key nets/0/a/b --config settings --config words"
    assert re.fullmatch("exported run/7 to out: .*\n", run(line))
    assert "--replace" in run(line, 1)
    assert json.loads(run(f"{line} --dtype bf16 --replace --json"))["name"] == "run/7"
    assert_opens_as("out", model.bfloat16())
    assert (tmp_path / "out" / "tokenizer.json").exists()
    run(f"{line} --no-weights --replace")
    assert sorted(os.listdir("out")) == ["config.json", "tokenizer.json", "tokenizer_config.json"]
    run("run/7 one.safetensors --key nets.1")
    assert list(safetensors.torch.load_file("one.safetensors")) == ["c.weight"]
    assert "has the keys 0, 1" in run("run/7 one.safetensors --key nets/2", 1)
    assert "only allowed with argument --model" in run("run/7 a.npz --dtype bf16", 2)
    assert "not allowed with argument --folder" in run("run/7 a --folder --key nets", 2)
