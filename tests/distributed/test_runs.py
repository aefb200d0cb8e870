"""`Checkpoints(distributed=True)` on real ranks."""

import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import anyio
import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from casstore import (
    AsyncStore,
    CasStoreError,
    ConflictError,
    CorruptError,
    MismatchError,
    Store,
    UnsupportedValueError,
)
from casstore._core import Repository, Transaction
from casstore._repository.objects.reading import ChunkReader
from casstore.checkpoints import AsyncCheckpoints, Checkpoints, _gloo, _shards
from tests.distributed.ranks import Job, blank, load, pause, random, run, save, sharded
from tests.helpers import assert_same


def training(layout, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(131, 260), torch.nn.Tanh(), torch.nn.Linear(260, 131)
    )
    size = dist.get_world_size() if dist.is_initialized() else 1
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    if layout in ("hsdp", "fsdp+tp"):
        mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("outer", "inner"))
    elif layout != "plain":
        mesh = init_device_mesh("cpu", (size,))
    if layout in ("fsdp", "hsdp"):
        fully_shard(model, mesh=mesh)
    elif layout == "tp":
        parallelize_module(model, mesh, plan)
    elif layout == "fsdp+tp":
        fully_shard(parallelize_module(model, mesh["inner"], plan), mesh=mesh["outer"])
    elif layout == "ddp":
        model = DistributedDataParallel(model)
    assert isinstance(next(model.parameters()), DTensor) == (layout not in ("plain", "ddp"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, step):
    state["model"](random(4, 131, seed=step) / 50).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def gathered(state):
    def whole(value):
        if isinstance(value, dict):
            return {key: whole(each) for key, each in sorted(value.items())}
        return (value.full_tensor() if isinstance(value, DTensor) else value).clone()

    weights, moments = get_state_dict(state["model"], state["optimizer"])
    return whole({"model": weights, "moments": moments["state"]})


def stored(step):
    return {"model": dict(step["model"]), "moments": step["optimizer"]["state"]}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def train_and_resume(store, saved_as, restored_as):
    for layout in saved_as:
        state = training(layout, seed=0)
        with Checkpoints(store, layout, keep_last=3, deltas=True, distributed=True) as run:
            assert run.restore(state) is None
            for step in (1, 2):
                train(state, step)
                run.save(step, state)
            expected = gathered(state)
            train(state, 3)  # while the save is in flight
        assert_equal(stored(run.load(2)), expected)
        fresh = training(layout, seed=1)
        assert run.restore(fresh) == 2
        train(fresh, 3)
        assert_equal(gathered(fresh), gathered(state))
        assert fresh["scheduler"].state_dict() == state["scheduler"].state_dict()
    for name, layout in restored_as.items():
        run = Checkpoints(store, name, distributed=True)
        state = training(layout, seed=1)
        assert run.restore(state) == 2
        assert_equal(gathered(state), stored(run.load(2)))


LAYOUTS = ("fsdp", "tp", "ddp", "hsdp", "fsdp+tp")


@pytest.mark.newest
def test_training_continues_exactly_and_a_step_restores_into_another_layout(store):
    run(2, train_and_resume, store, LAYOUTS[:3], {"fsdp": "tp", "tp": "ddp", "ddp": "fsdp"})
    run(4, train_and_resume, store, LAYOUTS[3:], {"tp": "fsdp+tp", "fsdp+tp": "hsdp"})
    assert store.check().ok
    for layout in LAYOUTS:
        alone = Checkpoints(store, layout)
        state = training("plain", seed=1)
        assert alone.restore(state) == 2
        assert_equal(gathered(state), stored(step := alone.load(2)))
        assert list(step) == ["model", "optimizer", "scheduler"]
        part = store.load_slice(alone.name(2), ("model", "2.weight"), (slice(3, 99), slice(7, 200)))
        assert_equal(part, state["model"][2].weight[3:99, 7:200])


# Each of these runs on two ranks.


def weights(step):
    tensors = {"rows": random(512, 256), "columns": random(256, 512, seed=1)}
    for tensor in tensors.values():
        tensor[step::100, ::50] = step
    return tensors


def state_at(step):
    return {"model": sharded(weights(step), {"columns": 1})}


def restored(run, **options):
    state = {"model": sharded(blank(weights(0)), {"columns": 1})}
    step = run.restore(state, **options)
    assert_same({key: each.full_tensor() for key, each in state["model"].items()}, weights(step))
    return step


def on_rank(rank, *patched, **options):
    return (
        patch.object(*patched, **options) if dist.get_rank() == rank else warnings.catch_warnings()
    )


def total(number):
    dist.all_reduce(tensor := torch.tensor(number))
    return tensor.item()


def replicas_are_written_once_and_each_rank_reads_its_part(store):
    mesh = init_device_mesh("cpu", (2,))
    copies = {f"plain {n}": random(256, 512, seed=10 + n) for n in range(2)}
    copies["dtensor"] = distribute_tensor(random(256, 512, seed=20), mesh)
    run, size = Checkpoints(store, "run", distributed=True), 256 * 512 * 4
    with patch.object(Transaction, "put", autospec=True, side_effect=Transaction.put) as put:
        run.save(1, state_at(1) | copies).result()
    written = sum(tensor.spec.nbytes for call in put.call_args_list for tensor in call.args[1])
    assert (total(written), written in (2 * size, 3 * size)) == (5 * size, True)
    with patch.object(ChunkReader, "fill", autospec=True, side_effect=ChunkReader.fill) as fill:
        restored(run)
    assert sum(out.size for call in fill.call_args_list for _, out in call.args[1]) == size


def retention_patches_archives_and_rollbacks(store):
    options = {"keep_last": 3, "keep_best": 1, "metric": "loss", "archive_keys": ["model"]}
    with Checkpoints(store, "run", deltas=True, distributed=True, **options) as run:
        for step in range(1, 7):
            run.save(step, state_at(step) | {"extra": step}, {"loss": torch.tensor(abs(step - 2))})
    assert (run.steps(), run.best, list(run.load(2))) == ([2, 4, 5, 6], 2, ["model"])
    assert store.stats().stored_bytes < 1.1 * sum(each.nbytes for each in weights(0).values())
    with Checkpoints(store, "run", distributed=True) as run:
        with pytest.raises(ConflictError, match="has reached step 6"):
            run.save(5, state_at(5))
        assert [restored(run, step=2), restored(run, step=4)] == [2, 4]
        run.save(5, state_at(5))
        assert run.steps() == [2, 4, 5]
        run.rewind(4)
        with run.fork(4, "fork") as fork:
            fork.save(7, state_at(7))
        run.delete(2)
    assert (run.steps(), restored(run), fork.steps(), restored(fork)) == ([4], 4, [4, 7], 7)


def saves_in_flight_do_not_share_their_copies(store):
    state = state_at(0)
    with Checkpoints(store, "run", distributed=True) as run:
        for step in range(1, 7):
            for key, tensor in state_at(step)["model"].items():
                state["model"][key].copy_(tensor)
            saving = run.save(step, state)
            if step % 3 == 1:
                saving.result()
    assert [restored(run, step=step) for step in run.steps()] == [1, 2, 3, 4, 5, 6]


def the_mirror_serves_another_machine_and_repairs_damage(store):
    root = Path(store.location)
    options = {"keep_last": 2, "mirror": root / "mirror", "distributed": True}
    with Checkpoints(root / "first", "run", **options) as run:
        for step in (1, 2, 3):
            run.save(step, state_at(step))
    assert Store(root / "mirror").names() == ["run/2", "run/3"]
    with Checkpoints(root / "second", "run", **options) as run:
        assert (run.latest, restored(run)) == (3, 3)
        damage_last_shard(Store(root / "second"), "run/3")
        assert restored(run) == 3
        for step in (4, 5):
            run.save(step, state_at(step))
    assert run.steps() == [4, 5]


def damage_last_shard(store, name):
    if dist.get_rank() == 0:
        digest = Repository.of(store).snapshot(name).node(("model", "columns")).chunks[-1].digest
        [file] = Path(store.location, "chunks").rglob(f"*{digest[-20:]}*")
        file.chmod(0o600)
        file.write_bytes(file.read_bytes()[::-1])
    dist.barrier()


def all_ranks_skip_a_step_that_one_finds_damaged(store):
    with Checkpoints(store, "run", distributed=True) as run:
        for step in (1, 2):
            run.save(step, state_at(step))
    damage_last_shard(store, "run/2")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert restored(run) == run.resume()[0] == 1
    assert ("'run/2': on rank 1" in "".join(str(w.message) for w in caught)) == (
        dist.get_rank() == 0
    )
    with pytest.raises(CorruptError, match="'run/2' is damaged"):
        restored(run, step=2)
    damage_last_shard(store, "run/1")
    with pytest.raises(CorruptError, match="none of the 2"):
        restored(run)


class Loader:
    def __init__(self, seen):
        self.seen = seen

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def own_values(seed):
    norm = torch.nn.BatchNorm1d(3)
    norm(random(4, 3, seed=seed))
    loader = Loader({seed: torch.tensor(seed)})
    return {
        "norm": norm,
        "loader": loader,
        "rng": torch.manual_seed(seed).get_state(),
        "big": random(200, 200, seed=seed),
    }


def assert_own_values(state, seed):
    expected = own_values(seed)
    assert_same(state["norm"].running_mean, expected["norm"].running_mean)
    assert_same([state["loader"].seen, state["big"]], [expected["loader"].seen, expected["big"]])
    assert_same(state["rng"], expected["rng"])


def each_rank_gets_back_its_own_values(store):
    rank, options = dist.get_rank(), {"keep_every": 1, "archive_keys": ["big"]}
    with Checkpoints(store, "run", distributed=True, **options) as run:
        for step in (1, 2):
            run.save(step, own_values(rank))
    run.restore(state := own_values(9))
    assert_own_values(state, rank)
    _, resumed = run.resume()
    assert (list(resumed), resumed["loader"]) == (list(state), state["loader"].state_dict())
    run.restore(archived := {"big": torch.zeros(200, 200)}, step=1)
    assert_same(archived["big"], state["big"])
    assert len(run.load(1)[".ranks"]["entries"]) == 1
    alone = Checkpoints(store, "run")
    with pytest.warns(UserWarning, match=r"own value of state\['loader'\], state\['rng'\]"):
        alone.restore(state := own_values(9))
    assert_own_values(state, 0)


def parameters_that_differ_need_the_same_world_size(store):
    torch.manual_seed(dist.get_rank())
    expert, fresh = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    with Checkpoints(store, "run", distributed=True) as run:
        run.save(1, {"expert": expert})
        run.restore({"expert": fresh})
    assert_equal(fresh.weight, expert.weight)
    with pytest.raises(MismatchError, match="differed between the ranks"):
        Checkpoints(store, "run").restore({"expert": fresh})


class Scaled(torch.Tensor):
    """A tensor that is stored as an object, as a quantized one is."""


def unusual_tensors(store):
    torch.serialization.add_safe_globals([Scaled])
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    alone = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "tensor"))["tensor"]
    tensors = {"one row": random(1, 20_000), "empty": random(0, 3), "cast": random(201, 200)}

    def state_of(tensors, scale):
        local = (random(100, 200, seed=rank) * scale).as_subclass(Scaled)
        return sharded(tensors, {"cast": 1}) | {
            "scalar": distribute_tensor(torch.tensor(3.0) * scale, mesh),
            "on each mesh": DTensor.from_local(random(200, 200) * scale, alone, [Shard(0)]),
            "object": DTensor.from_local(local, mesh, [Shard(0)]),
        }

    saved = state_of(tensors, 1)
    fresh = state_of(blank(tensors) | {"cast": torch.zeros(201, 200, dtype=torch.float64)}, 0)
    with Checkpoints(store, "run", distributed=True) as run:
        run.save(1, saved)
        run.restore(fresh)
        for key, tensor in saved.items():
            assert torch.equal(fresh[key].to_local().float(), tensor.to_local()), key
        for tensor, error, text in [
            (DTensor.from_local(torch.ones(2), mesh, [Partial()]), TypeError, "redistribute"),
            (
                DTensor.from_local(torch.ones(2) * rank, alone, [Shard(0)]),
                MismatchError,
                "two meshes",
            ),
            ([saved["cast"], torch.ones(2)][rank], MismatchError, "sharded on some ranks only"),
        ]:
            with pytest.raises(error, match=text):
                run.save(2, {"w": tensor}).result()
    assert run.steps() == [1]


def the_stages_of_a_pipeline_make_one_model(store):
    def stage(seed):
        torch.manual_seed(seed)
        model = torch.nn.ModuleDict({f"layer{dist.get_rank()}": torch.nn.Linear(2, 2)})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    state, fresh = stage(dist.get_rank()), stage(5)
    sum(each.sum() for each in state["model"].parameters()).backward()
    state["optimizer"].step()
    with Checkpoints(store, "run", distributed=True) as run:
        run.save(1, state)
        run.restore(fresh)
    assert_equal(gathered(fresh), gathered(state))
    assert len(fresh["optimizer"].state) == 2
    assert list(run.load(1)["model"])[::2] == ["layer0.weight", "layer1.weight"]


def steps_are_exchanged_with_dcp(store):
    train(state := training("tp", seed=0), 1)
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    save(state | {"model": model, "optimizer": optimizer}, store, "run/1")
    fresh = training("fsdp", 1)
    assert Checkpoints(store, "run", distributed=True).restore(fresh) == 1
    assert_equal(gathered(fresh), gathered(state))
    assert fresh["scheduler"].milestones == {1: 1, 3: 1}
    Checkpoints(store, "ours", distributed=True).save(1, state).result()
    other = training("fsdp", 2)
    load(
        dict(zip(state, get_state_dict(other["model"], other["optimizer"]), strict=False)),
        store,
        "ours/1",
    )
    assert_equal(gathered(other), gathered(state))


def an_error_on_one_rank_reaches_all_and_the_run_goes_on(store):
    with Checkpoints(store, "run", keep_last=1, distributed=True) as run:
        run.save(1, state_at(1)).result()
        with pytest.raises(UnsupportedValueError, match="object is not supported"):
            run.save(2, state_at(2) | {"bad": [0, object()][dist.get_rank()]}).result()
        full = OSError(28, "No space left on device")
        for rank, *patched in [(1, Transaction, "put"), (0, Transaction, "apply")]:
            with (
                on_rank(rank, *patched, side_effect=full),
                pytest.raises(OSError, match="No space"),
            ):
                run.save(2, state_at(2)).result()
        assert (run.steps(), restored(run)) == ([1], 1)
        unfit = {
            "model": sharded(blank(weights(0))) | [{}, {"other": torch.ones(1)}][dist.get_rank()]
        }
        with pytest.raises(MismatchError, match=r"state\['model'\]\['other'\] is not stored"):
            run.restore(unfit)
        assert not unfit["model"]["rows"].to_local().any()
        run.save(2, state_at(2))
    assert (run.steps(), restored(run)) == ([2], 2)


def a_rank_that_leaves_or_disagrees_is_an_error(store):
    run = Checkpoints(store, "run", distributed=True)
    expected = [(CasStoreError, "rank 1 has died or left"), (ZeroDivisionError, None)]
    error, text = expected[dist.get_rank()]
    with pytest.raises(error, match=text), run:
        run.save(1, state_at(1))
        run.save(2 // (1 - dist.get_rank()), state_at(2))
    with pytest.raises(MismatchError, match="rank 0 is about to save 'run/3', but rank 1 to"), run:
        assert restored(run) == 1
        run.save(3 + dist.get_rank(), state_at(3))
    with pytest.raises(CasStoreError, match="no longer connected"):
        run.save(5, state_at(5))
    assert run.steps() == [1]


def a_silent_rank_times_out_but_slow_work_on_rank_0_does_not(store):
    assert _gloo._timeout_of_job() == timedelta(seconds=100)
    dist.barrier()
    with patch.object(_gloo, "_timeout_of_job", return_value=timedelta(seconds=1)):
        run = Checkpoints(store, "run", distributed=True)
    assert run._lead("download", lambda: time.sleep(1.3) or 7) == 7
    if dist.get_rank() == 0:
        with pytest.raises(CasStoreError, match="timeout of 1 seconds"):
            run.save(1, {"step": 1})
    dist.barrier()


def sharded_state_needs_the_option(store):
    run, state = Checkpoints(store, "run"), training("fsdp", seed=0)
    for call in (lambda: run.save(1, state), lambda: run.restore(state)):
        with pytest.raises(UnsupportedValueError, match="distributed=True"):
            call()


def the_async_twin(store):
    async def main():
        async with AsyncCheckpoints(AsyncStore(store.location), "run", distributed=True) as run:
            with pytest.raises(TypeError, match="a step must be an int"):
                await run.save([1, "1"][dist.get_rank()], state_at(1))
            assert (await (await run.save(1, state_at(1)))).name == "run/1"
            state = state_at(0)
            assert await run.restore(state) == (await run.resume())[0] == 1
        assert_same(state["model"]["rows"].full_tensor(), weights(1)["rows"])

    anyio.run(main)


CASES = [
    replicas_are_written_once_and_each_rank_reads_its_part,
    retention_patches_archives_and_rollbacks,
    saves_in_flight_do_not_share_their_copies,
    the_mirror_serves_another_machine_and_repairs_damage,
    all_ranks_skip_a_step_that_one_finds_damaged,
    each_rank_gets_back_its_own_values,
    parameters_that_differ_need_the_same_world_size,
    unusual_tensors,
    the_stages_of_a_pipeline_make_one_model,
    steps_are_exchanged_with_dcp,
    an_error_on_one_rank_reaches_all_and_the_run_goes_on,
    a_rank_that_leaves_or_disagrees_is_an_error,
    a_silent_rank_times_out_but_slow_work_on_rank_0_does_not,
    sharded_state_needs_the_option,
    the_async_twin,
]


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(store, case):
    run(2, case, store)


def save_until_killed(store, victim):
    with Checkpoints(store, "run", keep_last=1, distributed=True) as run:
        run.save(1, state_at(1)).result()
        finish = _shards.Batches.finish
        with on_rank(victim, _shards.Batches, "finish", lambda self: (finish(self), pause())):
            return run.save(2, state_at(2)).exception()


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_in_a_save_leaves_the_previous_step_whole(store, victim):
    with Job(3, save_until_killed, store, victim) as job:
        job.expect("paused", victim)
        job.kill(victim)
        errors = job.expect("returned", *{0, 1, 2} - {victim})
    assert all(f"rank {victim} has died" in str(error) for error in errors)
    assert store.gc().removed_chunks
    assert_same(Checkpoints(store, "run").resume(), (1, {"model": weights(1)}))


def test_the_option_needs_a_process_group(store):
    with pytest.raises(ValueError, match="init_process_group"):
        Checkpoints(store, "run", distributed=True)
