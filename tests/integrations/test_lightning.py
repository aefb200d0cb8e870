"""Lightning with the plug-in, beside Lightning with its own files."""

import enum
import os
import pickle
import shutil
import signal
import threading
import time
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from casstore import ConflictError, CorruptError, Store, UnsupportedValueError
from casstore.integrations.lightning import CheckpointIO, load_from_checkpoint
from tests.helpers import assert_same, files_in, flip
from tests.integrations.libraries import unchanged_libraries
from tests.integrations.processes import as_bytes, forked, on_two_ranks, through_kills

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:Checkpoint directory",
    "ignore::FutureWarning",
    "ignore:the store has checkpoints",
)

INPUTS = torch.randn(8, 160, generator=torch.Generator().manual_seed(0))
TOP_TWO = {"monitor": "score", "save_top_k": 2, "save_last": True}


class Interrupted(Exception):
    pass


class Net(L.LightningModule):
    """Its score is best in epoch 1, and `actions` maps epochs to what happens at their start."""

    def __init__(self, seed=0, actions=None):
        super().__init__()
        torch.manual_seed(seed)
        self.frozen = torch.nn.Linear(160, 160).requires_grad_(False)
        self.head = torch.nn.Linear(160, 160)
        self.actions, self.epochs = actions or {}, []

    def on_train_epoch_start(self):
        self.epochs.append(self.current_epoch)
        self.actions.get(self.current_epoch, lambda: None)()

    def training_step(self, batch, _):
        self.log("score", abs(self.current_epoch - 1.1))
        return self.head(self.frozen(batch)).square().mean()

    def test_step(self, batch, _):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-4)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]


def interrupt():
    raise Interrupted


def trainer_for(store, folder, keep=TOP_TWO, *, deltas=False, callbacks=(), **options):
    """With no store, it writes its own files."""
    return L.Trainer(
        plugins=[CheckpointIO(store, deltas=deltas)] if store else [],
        callbacks=[ModelCheckpoint(folder, **keep), *callbacks],
        default_root_dir=folder,
        **{"max_epochs": 4, "accelerator": "cpu", "logger": False} | options,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def fit(trainer, model=None, resume=None, data=INPUTS):
    trainer.fit(model := model or Net(), DataLoader(data, 4), ckpt_path=resume)
    return model


def names_in(store):
    return sorted(name.rpartition("/")[2] for name in store.names() if "/.moved/" not in name)


def files_of(folder):
    return sorted(os.listdir(folder))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, as_bytes(fit(trainer_for(None, folder)))


@pytest.mark.parametrize("deltas", [False, True])
@pytest.mark.parametrize(
    "keep",
    [
        {},
        TOP_TWO,
        TOP_TWO | {"filename": "same"},
        {"save_last": "link"},
        {"save_top_k": -1, "every_n_train_steps": 3, "filename": "{epoch}/a"},
    ],
    ids=["default", "top two", "one name", "link", "all"],
)
def test_two_runs_keep_what_they_would_as_files(store, tmp_path, disk, keep, deltas):
    for seed in (0, 1):
        fit(trainer_for(None, tmp_path / "stock", keep), Net(seed))
        if not deltas:
            disk.is_open.clear()  # so that all but the last epoch's saves are pending together
        ours = trainer_for(store, tmp_path / "out", keep, deltas=deltas)
        fit(ours, Net(seed, {3: disk.is_open.set}))
    stock, out = ([*sorted((tmp_path / at).rglob("*.ckpt"))] for at in ("stock", "out"))
    assert [path.relative_to(tmp_path / "out") for path in out] == [
        path.relative_to(tmp_path / "stock") for path in stock
    ]
    assert any("-v1" in path.name for path in out)
    assert [f"/{name}" for name in store.names()] == sorted(map(str, out))
    assert store.stats().garbage_bytes == 0 and max(path.stat().st_size for path in out) < 1000
    for theirs, ours in zip(stock, out, strict=True):
        found, expected = CheckpointIO(store).load_checkpoint(ours), torch.load(theirs)
        assert len(found.pop("callbacks")) == len(expected.pop("callbacks")) == 1
        assert_same(found, expected)


def test_deltas_store_patches(tmp_path):
    sizes = []
    for deltas in (False, True):
        model = Net()
        model.head = torch.nn.Linear(160, 1600)  # too large for the manifest
        store = Store(tmp_path / str(deltas))
        keep = {"save_top_k": -1, "save_weights_only": True}
        fit(
            trainer_for(store, tmp_path / f"out{deltas}", keep, deltas=deltas),
            model.bfloat16(),
            data=INPUTS.bfloat16(),
        )
        sizes.append(store.stats().stored_bytes)
    assert sizes[1] < 0.8 * sizes[0]


@pytest.mark.parametrize("how", ["as left", "no files", "link", "moved", "stock files"])
def test_last_and_best(store, tmp_path, unbroken, how):
    folder, keep = tmp_path / "out", {"save_last": "link"} if how == "link" else TOP_TWO
    with pytest.raises(Interrupted):
        first = trainer_for(None if how == "stock files" else store, folder, keep)
        fit(first, Net(0, {2: interrupt}))
    if how in ("no files", "link"):
        shutil.rmtree(folder)
    elif how == "moved":
        folder = folder.rename(tmp_path / "moved")
    model = fit(trainer := trainer_for(store, folder, keep), Net(1), "last")
    assert (model.epochs, as_bytes(model)) == ([2, 3], unbroken[1])
    if how not in ("link", "moved"):
        assert files_of(folder) == files_of(unbroken[0])
        trainer.test(model, DataLoader(INPUTS), ckpt_path="best", verbose=False)
        best = Net.load_from_checkpoint(unbroken[0] / "epoch=1-step=4.ckpt")
        assert as_bytes(model) == as_bytes(best)


@pytest.mark.parametrize("how", ["resume", "start over", "one file", "while training"])
def test_moved_checkpoints_outlive_later_runs_in_their_old_folder(store, tmp_path, how):
    folder, moved = tmp_path / "out", tmp_path / "archive"
    keep = {"save_last": True, "enable_version_counter": how != "start over"}

    def move():
        io.teardown()
        expected.update({name: io.load_checkpoint(folder / name) for name in files_of(folder)})
        if how == "one file":
            moved.mkdir()
            (folder / "last.ckpt").rename(moved / "last.ckpt")
        else:
            shutil.copytree(folder, moved)  # as `mv` does between file systems
            shutil.rmtree(folder)

    expected, first = {}, trainer_for(store, folder, keep, max_epochs=2)
    io = first.strategy.checkpoint_io
    with pytest.warns(UserWarning, match=r"kept below '.*/out/\.moved'"):
        fit(first, Net(0, {1: move} if how == "while training" else {}))
        if how != "while training":
            move()
        fit(trainer_for(store, folder, keep), Net(1), None if how == "start over" else "last")
    store.gc()
    assert "last.ckpt" in files_of(moved)
    for name in files_of(moved):
        assert_same(io.load_checkpoint(moved / name)["state_dict"], expected[name]["state_dict"])
    assert io.load_checkpoint(folder / "last.ckpt")["epoch"] == 3


def test_a_pointer_of_the_first_release_loads(store, tmp_path):
    (io := CheckpointIO(store)).save_checkpoint({"epoch": 1}, path := tmp_path / "a.ckpt")
    notice = b"This checkpoint is in a casstore. Load it with casstore.integrations.lightning.\n"
    (tmp_path / "b.ckpt").write_bytes(notice + path.read_bytes().splitlines(keepends=True)[-1])
    assert io.load_checkpoint(tmp_path / "b.ckpt") == {"epoch": 1}


def test_only_its_own_trainer_is_changed(store, tmp_path):
    with unchanged_libraries("lightning", "torch.serialization") as check:
        other = trainer_for(None, tmp_path / "stock", max_epochs=1)
        fit(trainer := trainer_for(store, tmp_path / "out", max_epochs=2), Net(0, {1: check}))
        load_from_checkpoint(Net, store, trainer.checkpoint_callback.best_model_path)
        fit(other)
    assert "file_exists" not in vars(other.checkpoint_callback)
    assert torch.load(tmp_path / "stock" / "last.ckpt")["epoch"] == 0
    shutil.rmtree(tmp_path / "out")
    copy = pickle.loads(pickle.dumps(trainer_for(store, tmp_path / "out")))  # as ddp_spawn does
    assert fit(copy, Net(), "last").epochs == [2, 3]
    callback = pickle.loads(pickle.dumps(copy.checkpoint_callback))
    shutil.rmtree(tmp_path / "out")
    assert callback.file_exists(callback.last_model_path, copy)


def test_a_class_that_loads_in_its_own_way(store, tmp_path):
    class Own(WithArguments):
        @classmethod
        def load_from_checkpoint(cls, path, **options):
            return super().load_from_checkpoint(path, **options), os.path.getsize(path)

    path = saved(store, tmp_path / "out", model := WithArguments(Path("data")))
    loaded, size = load_from_checkpoint(Own, store, path)
    assert (as_bytes(loaded), loaded.hparams.first) == (as_bytes(model), Path("data"))
    assert size > 200_000


def test_a_run_whose_files_are_lost_is_not_overwritten(store, tmp_path):
    for _ in range(2):
        fit(trainer_for(store, tmp_path / "out", {}, max_epochs=1))
        shutil.rmtree(tmp_path / "out")
    assert names_in(store) == ["epoch=0-step=2-v1.ckpt", "epoch=0-step=2.ckpt"]


@pytest.mark.filterwarnings("ignore:.*was called without a model")
def test_checkpoints_of_exceptions_and_requeues_are_found_with_no_files(store, tmp_path):
    def make(*callbacks):
        return trainer_for(store, tmp_path / "out", {"save_top_k": 0}, callbacks=callbacks)

    trainer = make(OnExceptionCheckpoint(tmp_path / "out"))
    requeue = partial(trainer.save_checkpoint, tmp_path / "out" / "hpc_ckpt_1.ckpt")
    with pytest.raises(Interrupted):
        fit(trainer, Net(0, {1: requeue, 3: interrupt}))
    shutil.rmtree(tmp_path / "out")
    assert fit(make(), Net(), "hpc").epochs == [1, 2, 3]
    assert fit(make(OnExceptionCheckpoint(tmp_path / "out"))).epochs == [3]


def test_a_last_that_cannot_be_read_never_restarts_the_run(store, tmp_path):
    fit(trainer_for(store, folder := tmp_path / "out", max_epochs=1))
    with pytest.raises(FileNotFoundError, match=f"it was saved to {store.location}"):
        fit(trainer_for(Store(tmp_path / "other"), folder), Net(), "last")
    shutil.rmtree(folder)
    for manifest in files_in(store, "names"):
        flip(manifest, 100)
    with pytest.raises(CorruptError):
        fit(trainer_for(store, folder), Net(), "last")


@pytest.mark.parametrize("epoch", [1, 3])
def test_a_failed_save_stops_the_fit_and_deletes_nothing(store, tmp_path, disk, epoch):
    disk.is_full_for = lambda name: f"epoch={epoch}" in name
    with pytest.raises(OSError, match="No space left"):
        fit(trainer_for(store, tmp_path / "out", {}))
    kept = f"epoch={epoch - 1}-step={2 * epoch}.ckpt"
    assert kept in names_in(store) and kept in files_of(tmp_path / "out")
    assert not any(f"epoch={epoch}" in name for name in files_of(tmp_path / "out"))


def test_removals_keep_up_with_saves(store, tmp_path, monkeypatch):
    counts, delete = [], store.delete

    def slow(name):
        time.sleep(0.1)
        delete(name)
        counts.append(len(store.names()))

    monkeypatch.setattr(store, "delete", slow)
    durable = dict.fromkeys(range(12), store.close)
    fit(trainer_for(store, tmp_path / "out", {}, max_epochs=12), Net(0, durable))
    assert max(counts) <= 4 and len(store.names()) == 1


def test_a_save_by_the_program_is_durable_on_return(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = fit(trainer := trainer_for(store, tmp_path / "out", {"save_top_k": 0}, max_epochs=1))
    trainer.save_checkpoint("final.ckpt")
    [name] = store.names()
    assert store.info(name).meta == {"epoch": 1, "global_step": 2}
    store.copy(name, "release")
    shutil.copy("final.ckpt", "copy.ckpt")
    for path in ("final.ckpt", tmp_path / "final.ckpt", "release", "copy.ckpt"):
        assert as_bytes(load_from_checkpoint(Net, store, path, seed=1)) == as_bytes(model)
    assert CheckpointIO(store).load_checkpoint("release", "meta")["state_dict"]["head.bias"].is_meta
    with pytest.raises(Exception, match="This checkpoint is in a casstore|not in the zipfile"):
        Net.load_from_checkpoint("final.ckpt")
    trainer.save_checkpoint("final.ckpt")
    with pytest.raises(ConflictError, match="a copy of the pointer"):
        load_from_checkpoint(Net, store, "copy.ckpt")
    trainer.strategy.remove_checkpoint("final.ckpt")
    assert store.names() == ["release"]
    with pytest.raises(FileNotFoundError):
        load_from_checkpoint(Net, store, "final.ckpt")
    with pytest.raises(TypeError, match="storage_options"):
        trainer.save_checkpoint("a.ckpt", storage_options={})


def test_a_signal_handler_saves_while_a_save_is_awaited(store, tmp_path, disk):
    io, ours = CheckpointIO(store), threading.get_ident()

    def handler(*_):
        disk.is_open.set()
        io.save_checkpoint({"epoch": 2}, tmp_path / "requeue.ckpt")

    disk.is_open.clear()
    before = signal.signal(signal.SIGUSR1, handler)
    threading.Timer(0.3, signal.pthread_kill, (ours, signal.SIGUSR1)).start()
    try:
        io.save_checkpoint({"epoch": 1}, tmp_path / "a.ckpt")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert names_in(store) == ["a.ckpt", "requeue.ckpt"]
    assert io.load_checkpoint(tmp_path / "requeue.ckpt") == {"epoch": 2}


def test_the_tuner_puts_the_weights_back_and_leaves_nothing(store, tmp_path):
    (model := Net()).lr = 0.1
    tuner = Tuner(trainer_for(store, tmp_path / "out"))
    tuner.lr_find(model, DataLoader(INPUTS, 4), num_training=3, update_attr=False)
    assert (as_bytes(model), store.names()) == (as_bytes(Net()), [])


def test_fabric(store, tmp_path):
    fabric = L.Fabric(accelerator="cpu", plugins=[CheckpointIO(store)])
    fabric.save(tmp_path / "a.ckpt", {"model": Net(0), "step": 3})
    fabric.load(tmp_path / "a.ckpt", state := {"model": Net(1), "step": 0})
    assert (as_bytes(state["model"]), state["step"]) == (as_bytes(Net(0)), 3)
    assert names_in(store) == ["a.ckpt"]


class OldNet(pytorch_lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.head, self.epochs = torch.nn.Linear(160, width), []

    def training_step(self, batch, _):
        self.epochs.append(self.current_epoch)
        return self.head(batch).square().mean()

    configure_optimizers = Net.configure_optimizers


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_package_pytorch_lightning(store, tmp_path):
    for epochs in (1, 2):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        keep = pytorch_lightning.callbacks.ModelCheckpoint(tmp_path / "out", save_last=True)
        options = {"max_epochs": epochs, "accelerator": "cpu", "logger": False}
        trainer = pytorch_lightning.Trainer(plugins=CheckpointIO(store), callbacks=keep, **options)
        model = fit(trainer, OldNet(3), "last")
    assert (model.epochs, names_in(store)) == ([1, 1], ["epoch=1-step=4.ckpt", "last.ckpt"])
    assert as_bytes(load_from_checkpoint(OldNet, store, keep.best_model_path)) == as_bytes(model)


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


@dataclass
class Sizes:
    width: int
    mode: Mode


class WithArguments(Net):
    def __init__(self, first, second=None):
        super().__init__()
        self.save_hyperparameters(logger=False)


class WithConfig(Net):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.save_hyperparameters(config, logger=False)


def saved(store, folder, model):
    fit(trainer := trainer_for(store, folder, {}, max_epochs=1), model)
    return trainer.checkpoint_callback.best_model_path


def test_hyperparameters_come_back_as_they_were(store, tmp_path):
    root = OmegaConf.create({"rate": 0.1, "part": {"peak": "${rate}", "betas": [0.9], "a": "???"}})
    OmegaConf.set_struct(root, True)
    first = Namespace(data=Path("data"), mode=Mode.SLOW, sizes=[Sizes(3, Mode.FAST)])
    path = saved(store, tmp_path / "a", WithArguments(first, root.part))
    found = load_from_checkpoint(WithArguments, store, path).hparams
    assert found.first == first and found.first.mode is Mode.SLOW
    assert OmegaConf.to_container(found.second) == OmegaConf.to_container(root.part)
    assert found.second.peak == 0.1 and OmegaConf.is_struct(found.second)
    assert load_from_checkpoint(WithArguments, store, path, second=2).hparams.second == 2

    config = OmegaConf.create({"rate": 0.1, "peak": "${rate}", "mode": Mode.FAST, "at": Path("a")})
    found = load_from_checkpoint(
        WithConfig, store, saved(store, tmp_path / "b", WithConfig(config))
    )
    assert OmegaConf.is_dict(found.config) and found.config == config

    path = saved(store, tmp_path / "c", WithConfig(first))
    assert load_from_checkpoint(WithConfig, store, path).hparams == vars(first)


def test_a_checkpoint_chooses_no_code_by_itself(store, tmp_path, monkeypatch):
    given = torch.nn.GELU, partial(torch.add, alpha=Mode.FAST)
    load = partial(load_from_checkpoint, WithArguments, store)
    path = saved(store, tmp_path / "out", WithArguments(*given))
    with pytest.raises(UnsupportedValueError, match="names torch.nn.modules.activation.GELU"):
        load(path)
    with torch.serialization.safe_globals([torch.nn.GELU, torch.add]):
        assert load(path).hparams.first is torch.nn.GELU
    second = load(path, weights_only=False).hparams.second
    assert (second.func, second.keywords) == (torch.add, {"alpha": Mode.FAST})
    monkeypatch.delitem(globals(), "Mode")
    with pytest.raises(UnsupportedValueError, match="Mode: import its module"):
        load(path, weights_only=False)


@pytest.mark.filterwarnings("ignore:Attribute 'first' is an instance")
def test_what_cannot_be_saved_is_refused_before_the_first_epoch(store, tmp_path):
    with pytest.raises(UnsupportedValueError, match=r"(?s)hparams\['first'\].*ignore="):
        fit(trainer_for(store, tmp_path / "out"), model := WithArguments(torch.nn.ReLU()))
    (logger := CSVLogger(tmp_path))._log_model = True  # as those of W&B and MLflow keep it
    with pytest.raises(ValueError, match="would upload the pointers"):
        fit(trainer_for(store, tmp_path / "out", logger=logger), model)
    with pytest.raises(ValueError, match="not a local path"):
        fit(trainer_for(store, "memory://out"), model)
    assert model.epochs == []


def test_what_would_bypass_the_store_is_refused(store, tmp_path):
    class Own(SingleDeviceStrategy):
        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            torch.save(checkpoint, filepath)

    for strategy in (ModelParallelStrategy(), Own()):
        with pytest.raises(ValueError, match=f"{type(strategy).__name__} writes its own files"):
            trainer_for(store, tmp_path, strategy=strategy)
    with pytest.raises(ValueError, match="writes its own files"):
        L.Trainer(strategy=Own(checkpoint_io=CheckpointIO(store)))
    with pytest.raises(ValueError, match="CheckpointIO alone"):
        L.Trainer(plugins=[AsyncCheckpointIO(CheckpointIO(store))])
    for make in (partial(CheckpointIO, store.location), partial(CheckpointIO, store, deltas="no")):
        with pytest.raises(TypeError):
            make()


@pytest.mark.parametrize(
    ("name", "other", "text"),
    [
        ("_find_last_checkpoints", None, "no attribute '_find_last_checkpoints'"),
        ("file_exists", lambda self, path: None, r"file_exists takes \(self, path\)"),
        ("_save_last_checkpoint", lambda self: None, "no longer uses _link_checkpoint"),
    ],
)
def test_a_version_whose_hooks_have_moved_is_refused(store, monkeypatch, name, other, text):
    if other is None:
        monkeypatch.delattr(ModelCheckpoint, name)
    else:
        monkeypatch.setattr(ModelCheckpoint, name, other)
    with pytest.raises(RuntimeError, match=text):
        CheckpointIO(store)


def test_two_ranks(store, tmp_path, disk):
    def make(store, folder, **options):
        strategy = DDPStrategy(cluster_environment=LightningEnvironment())
        return trainer_for(store, tmp_path / folder, strategy=strategy, devices=2, **options)

    def job():
        weights = as_bytes(fit(make(None, "stock")))
        fit(make(store, "out", max_epochs=2))
        model = fit(trainer := make(store, "out"), Net(1), "last")
        last = load_from_checkpoint(Net, store, trainer.checkpoint_callback.last_model_path)
        assert as_bytes(model) == weights
        assert as_bytes(last) == as_bytes(Net.load_from_checkpoint(tmp_path / "stock/last.ckpt"))
        disk.is_full_for = lambda name: True
        with pytest.raises(OSError, match="No space left"):  # on both
            fit(make(store, "full", keep={}, max_epochs=1))
        return trainer.world_size, model.epochs

    assert on_two_ranks(job) == [(2, [2, 3])] * 2
    assert names_in(store) == files_of(tmp_path / "stock")


def test_ranks_that_lightning_starts(store, tmp_path):
    def job():
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        # A CUDA build of torch marks this fork of the test process, although it uses no GPU.
        torch.cuda._is_in_bad_fork = lambda: False
        trainer = trainer_for(store, tmp_path, strategy="ddp_fork", devices=2, max_epochs=2)
        model = fit(trainer)
        best = load_from_checkpoint(Net, store, trainer.checkpoint_callback.best_model_path)
        return as_bytes(model) == as_bytes(best) != as_bytes(Net())

    assert forked(job) is True
    assert names_in(store) == ["epoch=0-step=1.ckpt", "epoch=1-step=2.ckpt", "last.ckpt"]


class Classifier(Net):
    def __init__(self, model):
        super().__init__()
        self.frozen, self.head = None, model.train()

    def training_step(self, batch, index):
        torch.manual_seed(self.global_step)  # Lightning does not save the state of dropout
        return self.head(batch, labels=batch[:, 0] % 2).loss


def test_a_real_model_ends_on_the_same_weights_through_kills(store, tmp_path, classifier):
    tokens = torch.randint(1700, 2000, (8, 8), generator=torch.Generator().manual_seed(0))

    def job(store=store, folder=tmp_path / "out"):
        trainer = trainer_for(store, folder, {"save_last": True}, max_epochs=6)
        return as_bytes(fit(trainer, Classifier(classifier), "last", tokens))

    weights = forked(job, None, tmp_path / "stock")
    half_written, epochs, last = 0, [], f"{tmp_path}/out/last.ckpt"[1:]
    for _ in through_kills(job, tmp_path, kills=6, most=200):
        half_written += store.gc(dry_run=True).freed_bytes > 0
        epochs += [store.info(last).meta["epoch"]] if store.exists(last) else []
    assert half_written and epochs, "no kill came in mid-save, or none after a save"
    assert epochs == sorted(epochs)
    assert forked(job) == weights != as_bytes(Classifier(classifier))
    assert store.check().ok and "last-v1.ckpt" not in names_in(store)
