"""An attached Trainer beside a stock one."""

import copy
import enum
import json
import os
import shutil
import tempfile
from concurrent.futures import wait
from pathlib import Path
from typing import ClassVar

import peft
import pytest
import safetensors.torch
import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from bench.contenders import memory_status, reset_peak
from casstore import (
    ConflictError,
    CorruptError,
    NotFoundError,
    ReadOnlyError,
    Store,
    UnsupportedValueError,
)
from casstore.cli import main
from casstore.integrations.transformers import attach, from_pretrained
from casstore.interop import export_folder, import_folder
from tests.helpers import assert_same, files_in, flip
from tests.integrations.libraries import unchanged_libraries
from tests.integrations.processes import as_bytes, forked, on_two_ranks, through_kills

IS_VERSION_4 = transformers.__version__.startswith("4.")
TOKENS = torch.randint(300, (20, 8), generator=torch.Generator().manual_seed(0))
TEXTS = [{"input_ids": row, "labels": row} for row in TOKENS]
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score"}


def llama(seed=0, **sizes):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 32} | sizes
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2} | sizes
    config = LlamaConfig(tie_word_embeddings=True, attention_dropout=0.1, **sizes)
    return AutoModelForCausalLM.from_config(config)


def with_lora(model, *others):
    config = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    for name in others:
        model.add_adapter(name, copy.deepcopy(config))
        model.set_adapter(name)
    return model


def trainer_for(folder, model=None, *, cls=Trainer, best=4, data=TEXTS, given=None, **settings):
    """Its score is best at step `best`."""
    settings = {"max_steps": 8, "save_steps": 2, "learning_rate": 1e-2} | settings
    arguments = TrainingArguments(
        str(folder), per_device_train_batch_size=4, use_cpu=True, disable_tqdm=True, **settings
    )
    trainer = cls(
        llama() if model is None else model,
        arguments,
        train_dataset=data,
        eval_dataset=data[:2],
        compute_metrics=lambda _: {"score": -abs(trainer.state.global_step - best)},
        **given or {},
    )
    if IS_VERSION_4:  # it shuffles differently after a resume in the middle of an epoch
        trainer._get_train_sampler = torch.utils.data.SequentialSampler
    return trainer


def attached(store, folder, *model, **options):
    attach(trainer := trainer_for(folder, *model, **options), store, "run")
    return trainer


def trained(trainer, *resume):
    trainer.train(*resume)
    return as_bytes(trainer.model)


class Interrupted(Exception):
    pass


class At(TrainerCallback):
    def __init__(self, step, action=None):
        self._step, self._action = step, action

    def on_step_begin(self, args, state, *_, **__):
        if state.global_step == self._step:
            if self._action is None:
                raise Interrupted
            self._action()


def interrupt(trainer, step):
    trainer.add_callback(At(step))
    with pytest.raises(Interrupted):
        trainer.train()


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


def steps_of(store):
    return sorted(int(name.split("/")[1]) for name in store.names("run") if name[4].isdigit())


def temporary_files():
    return sorted(Path(tempfile.gettempdir()).glob("casstore-*"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder and the weights of a stock run."""
    folder = tmp_path_factory.mktemp("stock")
    return folder, trained(trainer_for(folder))


def test_a_checkpoint_exports_as_the_folder_that_trainer_writes(store, tmp_path, unbroken):
    stock, weights = unbroken
    assert trained(attached(store, tmp_path / "out")) == weights
    assert steps_of(store) == steps_in(stock) == [2, 4, 6, 8]
    assert (os.listdir(tmp_path / "out"), temporary_files()) == ([], [])

    ours, theirs = tmp_path / "4", stock / "checkpoint-4"
    assert main(["export", store.location, "run/4", str(ours), "--folder"]) == 0
    names = {*os.listdir(theirs)} - {"training_args.bin"}
    assert {*os.listdir(ours)} == names | {"training_args.json"}
    for name in names:
        if name.endswith(".json"):
            assert json.loads((ours / name).read_text()) == json.loads((theirs / name).read_text())
        elif name.endswith(".safetensors"):
            found, expected = (safetensors.safe_open(at / name, "pt") for at in (ours, theirs))
            assert found.metadata() == expected.metadata()
            assert_same(*(dict(sorted(each.get_tensors().items())) for each in (found, expected)))
        elif name != "rng_state.pth":
            assert_same(torch.load(ours / name), torch.load(theirs / name))
    arguments = json.loads((ours / "training_args.json").read_text())
    assert arguments["output_dir"] == str(tmp_path / "out")
    assert trained(trainer_for(tmp_path / "plain", llama(1)), str(ours)) == weights
    opened = AutoModelForCausalLM.from_pretrained(ours)
    assert as_bytes(opened) == as_bytes(from_pretrained(AutoModelForCausalLM, store, "run/4"))


def test_no_tensor_reaches_a_folder_and_nothing_is_a_pickle(store, tmp_path):
    sizes = []

    class Watching(Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            files = Path(self.args.output_dir).rglob("*")
            sizes.extend(path.stat().st_size for path in files if path.suffix != ".json")

    attached(store, tmp_path / "out", cls=Watching, max_steps=2).train()
    assert len(sizes) == 6 and max(sizes) <= 4096  # a folder, and five placeholders
    files = {key for key, each in store.load("run/2").items() if isinstance(each, bytes)}
    assert files and all(name.endswith(".json") for name in files)


def test_only_its_own_trainer_is_changed(store, tmp_path):
    def watched(*model, **options):
        trainer = attached(store, tmp_path / "out", *model, **EVALUATED | options)
        trainer.model.register_state_dict_pre_hook(check)
        trainer.model.register_load_state_dict_pre_hook(check)
        return trainer

    class Watched(transformers.LlamaForCausalLM):
        def eval(self):
            check()
            return super().eval()

    libraries = "transformers.trainer", "transformers.modeling_utils", "safetensors", "peft.peft"
    with unchanged_libraries(*libraries, "torch.serialization") as check:
        watched(max_steps=2).train()
        (trainer := watched(max_steps=4, load_best_model_at_end=True)).train(True)
        assert type(from_pretrained(Watched, store, "run/4")) is Watched
    assert type(trainer) is Trainer and "save_pretrained" not in vars(trainer.model)


def test_older_checkpoints_keep_only_their_model(store, tmp_path, unbroken):
    def trainer(keep_resumable=2, **options):
        trainer = trainer_for(tmp_path / "out", **options)
        attach(trainer, store, "run", keep_resumable=keep_resumable, mirror=tmp_path / "mirror")
        return trainer

    interrupt(trainer(), 7)
    assert trained(trainer(), True) == unbroken[1]
    for each in (store, Store(tmp_path / "mirror")):
        whole = [step for step in steps_of(each) if "optimizer.pt" in each.load(f"run/{step}")]
        assert (steps_of(each), whole) == ([2, 4, 6, 8], [6, 8])
    stock = AutoModelForCausalLM.from_pretrained(unbroken[0] / "checkpoint-2")
    assert as_bytes(from_pretrained(AutoModelForCausalLM, store, "run/2")) == as_bytes(stock)
    with pytest.raises(ValueError, match="keep_resumable has dropped its optimizer"):
        trainer().train("run/2")
    for count, error in ((0, ValueError), (True, TypeError)):
        with pytest.raises(error, match="keep_resumable"):
            trainer(count)


def test_the_best_model_loads_without_its_optimizer(store, tmp_path):
    options = EVALUATED | {"load_best_model_at_end": True, "save_total_limit": 2}
    attach(trainer := trainer_for(tmp_path / "out", **options), store, "run", keep_resumable=1)
    assert trained(trainer) == as_bytes(from_pretrained(AutoModelForCausalLM, store, "run/4"))
    assert steps_of(store) == [4, 8] and "optimizer.pt" not in store.load("run/4")


def test_saves_go_on_beside_training_and_end_before_it_returns(store, tmp_path, disk, unbroken):
    trainer, seen = attached(store, tmp_path / "out"), []
    disk.is_open.clear()
    trainer.add_callback(At(7, lambda: (seen.append(store.names()), disk.is_open.set())))
    trainer.train()
    assert (seen, steps_of(store)) == ([[]], [2, 4, 6, 8])
    expected = safetensors.torch.load_file(unbroken[0] / "checkpoint-2" / "model.safetensors")
    for key, tensor in store.load("run/2")["model.safetensors"].items():
        assert torch.equal(tensor, expected[key])


@pytest.mark.filterwarnings("ignore:the save of")
@pytest.mark.parametrize("step", [4, 8])
def test_a_failed_save_stops_the_training_and_deletes_nothing(store, tmp_path, disk, step):
    trainer = trainer_for(tmp_path / "out", save_total_limit=1)
    run = attach(trainer, store, "run")
    disk.is_full_for = lambda name: name == f"run/{step}"
    trainer.add_callback(At(4, lambda: wait([run._planner.last.future])))
    with pytest.raises(OSError, match="No space left"):
        trainer.train()
    assert (trainer.state.global_step, run.steps()) == (min(step + 1, 8), [step - 2])


@pytest.mark.parametrize("how", ["True", "name", "stock folder", "True, in a folder", "imported"])
def test_resuming_ends_on_the_same_weights(store, tmp_path, unbroken, how):
    stock, weights = unbroken
    folder = stock / "checkpoint-6"
    if how in ("True", "name"):
        interrupt(attached(store, tmp_path / "out"), 7)
    elif how == "imported":
        import_folder(store, "run/6", folder)
    elif how == "True, in a folder":
        shutil.copytree(folder, tmp_path / "out" / folder.name)
    resume = {"name": "run/2", "stock folder": str(folder)}.get(how, True)
    trainer = attached(store, tmp_path / "out", llama(1))
    trainer.train(resume_from_checkpoint=resume)
    assert as_bytes(trainer.model) == weights
    assert (steps_of(store)[-1], temporary_files()) == (8, [])


def test_resuming_passes_over_damage_and_never_restarts_silently(store, tmp_path, unbroken):
    for resume, text in ((True, "No valid checkpoint found below 'run/'"), ("run/2", "neither")):
        with pytest.raises(ValueError, match=text):
            attached(store, tmp_path / "out").train(resume)
    interrupt(attached(store, tmp_path / "out"), 3)
    sound = files_in(store, "chunks")
    with pytest.raises(ConflictError, match=r"afresh, but 'run/2' exists.*restart=True"):
        attached(store, tmp_path / "out").train()
    attach(trainer := trainer_for(tmp_path / "out"), store, "run", restart=True)
    interrupt(trainer, 5)
    flip(max({*files_in(store, "chunks")} - {*sound}), 0)
    with pytest.raises(CorruptError):
        attached(store, tmp_path / "out").train("run/4")
    with pytest.warns(UserWarning, match="skipping the checkpoint 'run/4'"):
        assert trained(attached(store, tmp_path / "out", llama(1)), True) == unbroken[1]


@pytest.mark.parametrize(
    ("limit", "best", "kept"), [(1, 4, [4]), (2, 2, [2, 8]), (2, 8, [6, 8]), (3, 2, [2, 6, 8])]
)
def test_the_limit_and_the_best_model_are_as_with_folders(store, tmp_path, limit, best, kept):
    options = EVALUATED | {"save_total_limit": limit, "load_best_model_at_end": True, "best": best}
    weights = trained(trainer_for(tmp_path / "stock", **options))
    interrupt(attached(store, tmp_path / "out", **options), 7)
    # The folders of an earlier run are not this one's to delete.
    (tmp_path / "out" / "checkpoint-1").mkdir()
    run = attach(trainer := trainer_for(tmp_path / "out", **options), store, "run")
    assert (trained(trainer, True), run.best) == (weights, best)
    assert steps_of(store) == steps_in(tmp_path / "stock") == kept
    assert (steps_in(tmp_path / "out"), store.stats().garbage_bytes) == ([1], 0)
    assert trainer.state.best_model_checkpoint == f"run/{best}"
    assert store.info(f"run/{best}").meta["metrics"]["eval_score"] == 0


def test_a_step_that_is_evaluated_after_its_save_may_be_best(store, tmp_path):
    options = {"eval_strategy": "epoch", "metric_for_best_model": "score", "best": 5}
    options |= {"save_steps": 5, "save_total_limit": 1, "max_steps": 12}
    (stock := trainer_for(tmp_path / "stock", **options)).train()
    (ours := attached(store, tmp_path / "out", **options)).train()
    assert stock.state.best_model_checkpoint.endswith("checkpoint-5")
    assert ours.state.best_model_checkpoint == "run/5"
    assert steps_of(store) == steps_in(tmp_path / "stock") == [5]


@pytest.mark.newest
def test_a_just_in_time_checkpoint_is_stored(store, tmp_path):
    trainer = attached(store, tmp_path / "out", enable_jit_checkpoint=True, save_steps=100)
    callbacks = trainer.callback_handler.callbacks
    [manager] = [each.jit_manager for each in callbacks if hasattr(each, "jit_manager")]
    trainer.add_callback(At(2, manager._enable_checkpoint))  # as SIGTERM does, after a pause
    trainer.train()
    assert steps_of(store) == [2]
    assert store.load("run/2")["optimizer.pt"]["state"][0]["step"] == 2


def test_resuming_from_an_earlier_step_abandons_the_later_ones(store, tmp_path):
    attached(store, tmp_path / "out", save_total_limit=3).train()
    attached(store, tmp_path / "out", save_total_limit=3, max_steps=5).train("run/4")
    assert steps_of(store) == [4, 5]
    assert store.names("run/abandoned") == ["run/abandoned/6", "run/abandoned/8"]


@pytest.mark.parametrize(("limit", "kept"), [(1, [2]), (2, [2, 8])])
def test_a_new_machine_resumes_from_the_mirror_with_its_best(tmp_path, bucket, limit, kept):
    options = EVALUATED | {"save_total_limit": limit, "load_best_model_at_end": True, "best": 2}
    weights, mirror = trained(trainer_for(tmp_path / "stock", **options)), bucket.location
    trainer = trainer_for(tmp_path / "out", **options)
    attach(trainer, Store(tmp_path / "lost"), "run", deltas=True, mirror=mirror)
    interrupt(trainer, 7)
    assert steps_of(Store(mirror)) == [2, 6]
    trainer = trainer_for(tmp_path / "out", llama(1), **options)
    run = attach(trainer, Store(tmp_path / "new"), "run", deltas=True, mirror=Store(mirror))
    assert trained(trainer, run.latest is not None) == weights
    assert steps_of(Store(mirror)) == steps_of(Store(tmp_path / "new")) == kept


@pytest.mark.filterwarnings("ignore:the mirror")
def test_a_new_machine_does_not_start_afresh_while_its_mirror_is_away(store, tmp_path, monkeypatch):
    def away(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(mirror := Store(tmp_path / "mirror"), "names", away)
    with pytest.raises(ConnectionError):
        attach(trainer_for(tmp_path / "out"), store, "run", mirror=mirror)
    store.save("run/2", {})
    assert attach(trainer_for(tmp_path / "out"), store, "run", mirror=mirror).latest == 2


@pytest.mark.parametrize(
    "others", [(), pytest.param(("second",), marks=pytest.mark.newest)], ids=["one", "two"]
)
def test_adapters_are_as_with_folders(store, tmp_path, others):
    llama().save_pretrained(base := tmp_path / "base")
    options = {} if others else EVALUATED | {"load_best_model_at_end": True, "best": 6}

    def model(seed):
        torch.manual_seed(seed)
        return with_lora(AutoModelForCausalLM.from_pretrained(base), *others)

    weights = trained(trainer_for(tmp_path / "stock", model(0), **options))
    interrupt(attached(store, tmp_path / "out", model(0), **options), 5)
    assert trained(attached(store, tmp_path / "out", model(1), **options), True) == weights
    assert store.info("run/8").nbytes < 30_000 < (base / "model.safetensors").stat().st_size
    export_folder(store, "run/8", tmp_path / "8")
    for cls in (AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        expected = as_bytes(cls.from_pretrained(tmp_path / "stock" / "checkpoint-8"))
        assert as_bytes(from_pretrained(cls, store, "run/8")) == expected
        assert as_bytes(cls.from_pretrained(tmp_path / "8")) == expected


@pytest.mark.filterwarnings("ignore:Could not find a config file")
def test_an_adapter_finds_its_base_in_the_store(store, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    import_folder(store, "base", tmp_path / "base")
    model = with_lora(from_pretrained(AutoModelForCausalLM, store, "base"))
    attached(store, tmp_path / "out", model, max_steps=2).train()
    for cls in (AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        loaded = from_pretrained(cls, store, "run/2")
        assert torch.equal(loaded(TOKENS).logits, model.eval()(TOKENS).logits)
        assert loaded.peft_config["default"].base_model_name_or_path == "casstore:base"


class Phase(enum.Enum):
    LATE = 1


def extra_state(step):
    odd = [torch.ones(3, dtype=torch.bool), torch.ones(0, 2), torch.eye(3, 2).T, torch.tensor(step)]
    return {"phase": Phase.LATE, "tensors": [*odd, torch.eye(2).to_sparse()]}


class Averaging(Trainer):
    """Saves other weights than it trains, and files of its own."""

    loaded: ClassVar = []

    def _save(self, *arguments, **options):
        weight = self.model.lm_head.weight.data
        live = weight.clone()
        weight.fill_(0.5)
        super()._save(*arguments, **options)
        weight.copy_(live)

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        torch.save(extra := extra_state(self.state.global_step), folder / "draft.pt")
        for tensor in extra["tensors"]:
            tensor.zero_()
        (folder / "draft.pt").rename(folder / "extra.pt")
        with Path(self.args.output_dir, "log.txt").open("a") as log:
            log.write(f"{self.state.global_step} ")

    def _load_from_checkpoint(self, folder, model=None):
        super()._load_from_checkpoint(folder, model)
        self.loaded.append(torch.load(Path(folder, "extra.pt"), weights_only=False))


def test_a_subclass_saves_and_loads_in_its_own_way(store, tmp_path):
    interrupt(attached(store, tmp_path / "out", cls=Averaging), 5)
    assert (store.load("run/4")["model.safetensors"]["model.embed_tokens.weight"] == 0.5).all()
    attached(store, tmp_path / "out", cls=Averaging).train(True)
    [found] = Averaging.loaded
    assert found["phase"] is Phase.LATE
    torch.testing.assert_close(found["tensors"], extra_state(4)["tensors"], rtol=0, atol=0)
    assert (tmp_path / "out" / "log.txt").read_text() == "2 4 6 8 "


def test_a_subclass_cannot_take_a_placeholder_for_a_checkpoint(store, tmp_path):
    class Copying(Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            folder = Path(self.args.output_dir)
            shutil.copytree(folder / "checkpoint-2", folder / "latest")

    with pytest.raises(RuntimeError, match="out of a checkpoint's folder"):
        attached(store, tmp_path / "out", cls=Copying).train()
    assert os.listdir(tmp_path / "out") == []


def test_a_plain_module_and_save_model(store, tmp_path):
    class Plain(torch.nn.Embedding):
        def forward(self, input_ids, labels):
            return {"loss": super().forward(input_ids).square().mean()}

    trainer = attached(store, tmp_path / "out", Plain(300, 4), save_only_model=True, max_steps=2)
    trainer.train()
    saved = store.load("run/2")
    assert "optimizer.pt" not in saved
    trainer.save_model()
    written = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    assert_same(saved["model.safetensors"], written)


def test_what_would_bypass_the_store_is_refused(store, tmp_path, monkeypatch):
    trainer = trainer_for(tmp_path / "out")
    for owner, setting, text in (
        (trainer, "is_deepspeed_enabled", "DeepSpeed"),
        (trainer, "is_tp_enabled", "sharded"),
        (trainer.args, "push_to_hub", "hub_strategy='end'"),
    ):
        with monkeypatch.context() as patch, pytest.raises(ValueError, match=text):
            patch.setattr(owner, setting, True, raising=False)
            attach(trainer, store, "run")
    for arguments, error in (
        ((trainer.model, store, "run"), TypeError),
        ((trainer, store.location, "run"), TypeError),
        ((trainer, store, ""), ValueError),
        ((trainer, Store(store.location, read_only=True), "run"), ReadOnlyError),
    ):
        with pytest.raises(error):
            attach(*arguments)
    attach(trainer, store, "run")
    with pytest.raises(ValueError, match="attached already"):
        attach(trainer, store, "other")
    with pytest.raises(ValueError, match="hyperparameter search"):
        trainer.train(trial={"learning_rate": 1})


@pytest.mark.parametrize(
    ("owner", "name", "other", "text"),
    [
        (Trainer, "_save_checkpoint", None, "no attribute '_save_checkpoint'"),
        (Trainer, "train", lambda self, trial: None, r"train takes \(self, trial\)"),
        (Trainer, "_maybe_log_save_evaluate", lambda self: None, "no longer uses _save_checkpoint"),
    ],
)
def test_a_version_whose_hooks_have_moved_is_refused(
    store, tmp_path, monkeypatch, owner, name, other, text
):
    trainer = trainer_for(tmp_path / "out")
    monkeypatch.setattr(owner, name, other) if other else monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=text):
        attach(trainer, store, "run")
    assert "train" not in vars(trainer)


@pytest.mark.filterwarnings("ignore:the save of")
def test_two_ranks(store, tmp_path, disk):
    options = EVALUATED | {"save_total_limit": 1, "load_best_model_at_end": True, "best": 8}

    def job():
        weights = trained(trainer_for(tmp_path / "stock", **options))
        disk.is_full_for = lambda name: name == "run/6"
        with pytest.raises(OSError, match="No space left"):  # on both
            attached(store, tmp_path / "out", **options | {"max_steps": 8, "best": 2}).train()
        disk.is_full_for = lambda name: False
        attach(trainer := trainer_for(tmp_path / "out", **options), store, "two")
        interrupt(trainer, 5)
        attach(trainer := trainer_for(tmp_path / "out", llama(1), **options), store, "two")
        assert trained(trainer, True) == weights
        return trainer.args.world_size, trainer.state.best_model_checkpoint, store.names("two")

    assert on_two_ranks(job) == [(2, "two/8", ["two/8"])] * 2
    assert {"rng_state_0.pth", "rng_state_1.pth"} <= store.load("two/8").keys()


def test_a_real_model_ends_on_the_same_weights_through_kills(store, tmp_path, classifier):
    data = [{"input_ids": row + 1700, "labels": int(row[0]) % 2} for row in TOKENS]
    options = {"data": data, "max_steps": 12, "save_total_limit": 2, "learning_rate": 1e-4}

    def job():
        trainer = trainer_for(tmp_path / "out", classifier, **options)
        run = attach(trainer, store, "run")
        return trained(trainer, run.latest is not None)

    weights = forked(lambda: trained(trainer_for(tmp_path / "stock", classifier, **options)))
    half_written, latest = 0, set()
    for _ in through_kills(job, store.location, kills=6, most=160):
        half_written += store.gc(dry_run=True).freed_bytes > 0
        latest.update(steps_of(store)[-1:])
    assert half_written and latest, "no kill came in mid-save, or none after a save"
    assert forked(job) == weights != as_bytes(classifier)
    assert store.check().ok and steps_of(store)[-1] == 12


def test_a_model_and_a_tokenizer_from_an_imported_folder(store, tmp_path, mini_lm):
    import_folder(store, "mini", mini_lm)
    model = from_pretrained(AutoModel, store, "mini")
    assert as_bytes(model) == as_bytes(AutoModel.from_pretrained(mini_lm))
    assert (model.name_or_path, temporary_files()) == ("casstore:mini", [])
    assert from_pretrained(AutoConfig, store, "mini", num_hidden_layers=2).num_hidden_layers == 2
    tokenizer = from_pretrained(AutoTokenizer, store, "mini")
    attached(
        store,
        tmp_path / "out",
        given={"processing_class": tokenizer},
        max_steps=1,
    ).train()
    for each in (tokenizer, from_pretrained(AutoTokenizer, store, "run/1")):
        assert each("Hello, world").input_ids == [101, 7592, 1010, 2088, 102]


@pytest.mark.parametrize("layout", ["shards", "variant", "pickle", "subfolder"])
def test_other_folders_load_with_their_weights_tied(store, tmp_path, layout):
    model, folder, options = llama(vocab_size=5000), tmp_path / "model", {}
    model.generation_config.max_new_tokens = 7
    if layout == "shards":
        model.save_pretrained(folder, max_shard_size="50KB")
    elif layout == "variant":
        model.save_pretrained(folder, **(options := {"variant": "other"}))
    elif layout == "subfolder":
        model.save_pretrained(folder / "sub")
        options = {"subfolder": "sub", "disable_mmap": True}
    else:
        model.save_pretrained(folder)
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    import_folder(store, "model", folder)
    loaded = from_pretrained(AutoModelForCausalLM, store, "model", **options)
    assert as_bytes(loaded) == as_bytes(model)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.generation_config.max_new_tokens == 7


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1), (torch.bfloat16, 0.5)])
def test_a_load_holds_no_second_copy(store, tmp_path, dtype, share):
    model = llama(hidden_size=256, intermediate_size=1024, num_hidden_layers=24)
    model.save_pretrained(tmp_path / "model")
    size = import_folder(store, "model", tmp_path / "model").nbytes

    def peak():
        before = reset_peak()
        loaded = from_pretrained(AutoModelForCausalLM, store, "model", dtype=dtype)
        assert loaded.dtype == dtype
        return memory_status("VmHWM") - before

    assert forked(peak) < (share + 0.6) * size


def test_a_class_that_loads_in_its_own_way_gets_real_files(store, tmp_path):
    class Own:
        @staticmethod
        def from_pretrained(folder):
            return safetensors.torch.load_file(f"{folder}/model.safetensors")

    llama().save_pretrained(tmp_path / "model")
    import_folder(store, "model", tmp_path / "model")
    assert_same(from_pretrained(Own, store, "model"), Own.from_pretrained(tmp_path / "model"))


def test_a_step_that_is_pruned_while_it_loads_is_not_found(store, tmp_path):
    class Late(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            store.delete("run/1")
            store.gc()

    llama().save_pretrained(tmp_path / "model")
    import_folder(store, "run/1", tmp_path / "model")
    with pytest.raises(NotFoundError, match="'run/1' was deleted"):
        from_pretrained(Late, store, "run/1")


def test_from_pretrained_refuses_what_is_no_sound_folder(store, tmp_path):
    llama().save_pretrained(tmp_path / "model")
    import_folder(store, "model", tmp_path / "model")
    store.save_many({"arrays": llama().state_dict(), "outside": {"..": {"a": b""}}})
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    offload = {"device_map": places | {"model.layers": "disk"}, "offload_folder": tmp_path}
    with pytest.raises(ValueError, match="offloading to disk"):
        from_pretrained(AutoModelForCausalLM, store, "model", **offload)
    for chunk in files_in(store, "chunks"):
        flip(chunk, 0)
    for cls, name, error in (
        (AutoModel, "model", CorruptError),
        (AutoModel, "absent", NotFoundError),
        (AutoModel, "arrays", UnsupportedValueError),
        (AutoModel, "outside", UnsupportedValueError),
        (dict, "model", TypeError),
    ):
        with pytest.raises(error):
            from_pretrained(cls, store, name)
    assert temporary_files() == []
