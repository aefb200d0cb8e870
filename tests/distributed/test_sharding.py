"""Checkpoints that several ranks save, and any number load."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from casstore import MismatchError, NotFoundError, Store, TensorSpec
from casstore.integrations.torch import StorageWriter
from tests.distributed.ranks import Job, blank, fails_with, load, random, run, sharded
from tests.distributed.ranks import save as dcp_save
from tests.helpers import assert_same, files_in

COLUMNS = {"columns": 1, "small columns": 1}


def model():
    return {
        "rows": random(4201, 1000),  # several chunks a shard
        "columns": random(301, 500, seed=1),
        "half": random(1001, 70, seed=2, dtype=torch.bfloat16),
        "one row": random(1, 50_000, seed=3),  # all shards but one are empty
        "small": random(7, 3, seed=4),
        "small columns": random(5, 7, seed=5, dtype=torch.int16),
        "empty": random(0, 4),
    }


def common():
    return {"replicated": random(200, 200, seed=6), "scalar": torch.tensor(2.5), "step": 7}


def save_model(store):
    dcp_save({"model": sharded(model(), COLUMNS), **common()}, store)


def check_model(store, axes):
    others = {"replicated": torch.zeros(200, 200), "scalar": torch.tensor(0.0), "step": 0}
    state = load({"model": sharded(blank(model()), axes), **others}, store)
    for key, expected in sharded(model(), axes).items():
        assert_same(state["model"][key].to_local(), expected.to_local())
    assert_same({key: state[key] for key in others}, common())


@pytest.fixture(scope="module", params=[None, "zstd"], ids=["raw", "zstd"])
def saved(request, tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("saved"), compression=request.param)
    run(2, save_model, store)
    return store


@pytest.mark.parametrize(
    ("size", "axes"), [(1, {}), (2, COLUMNS), (3, COLUMNS), (3, {"rows": 1, "one row": 1})]
)
def test_two_ranks_save_and_any_number_load(saved, size, axes):
    run(size, check_model, saved, axes)


def test_plain_tensors_load_it_without_a_process_group(saved):
    assert_same(load({"model": blank(model())}, saved), {"model": model()})


def test_it_is_an_ordinary_value(saved):
    assert saved.names() == ["c"]
    assert saved.info("c").tensors["model", "rows"] == TensorSpec("float32", (4201, 1000))
    assert saved.check().ok
    assert saved.gc().removed_chunks == 0
    assert_same(saved.load("c"), {"model": model(), **common()})
    saved.copy("c", "copy")
    assert_same(load({"model": blank(model())}, saved, "copy"), {"model": model()})
    saved.delete("copy")


def test_ranks_load_what_store_save_wrote(store):
    store.save("c", {"model": model(), **common()})
    run(3, check_model, store, COLUMNS)


def save_with_one_shard_changed(store):
    state = sharded({"a": random(400, 200), "b": random(200, 400, seed=1)}, {"b": 1})
    counts = []
    for name in ("first", "same", "changed"):
        if name == "changed" and dist.get_rank() == 1:
            state["b"].to_local()[0, 0] += 1
        dcp_save(state, store, name)
        counts.append(len(files_in(store, "chunks")))
        dist.barrier()
    return counts


def test_unchanged_shards_cost_no_space(store):
    assert run(2, save_with_one_shard_changed, store) == [[4, 4, 5]] * 2


def on_a_grid(store):
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = [[Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(0), Shard(0)]]

    def placed(tensor, shift):
        return {
            str(i): distribute_tensor(tensor, mesh, layouts[i - shift], src_data_rank=None)
            for i in range(3)
        }

    dcp_save(placed(random(203, 201), 0), store)
    found = load(placed(torch.zeros(203, 201), 1), store)
    for key, expected in placed(random(203, 201), 1).items():
        assert_same(found[key].to_local(), expected.to_local())


def test_a_mesh_of_two_dimensions(store):
    run(4, on_a_grid, store)
    assert_same(store.load("c", keys=["1", "2"]), dict.fromkeys("12", random(203, 201)))


def with_sharded_tensors(store):
    def made(axis):  # two shards on each rank
        places = [f"rank:{rank}/cpu" for rank in (0, 1, 0, 1)]
        tensor = sharded_tensor.zeros(ChunkShardingSpec(axis, places), 400, 100)
        return tensor, [
            (shard.tensor, random(400, 100).chunk(4, axis)[dist.get_rank() + 2 * i])
            for i, shard in enumerate(tensor.local_shards())
        ]

    source, pairs = made(0)
    for local, expected in pairs:
        local.copy_(expected)
    dcp_save({"w": source}, store)
    target, pairs = made(1)
    load({"w": target}, store)
    for local, expected in pairs:
        assert_same(local, expected)


def test_sharded_tensors(store):
    run(2, with_sharded_tensors, store)
    assert_same(store.load("c"), {"w": random(400, 100)})


def train(store, resume):
    """Gives the loss after two steps, between which the state is saved or loaded."""
    torch.manual_seed(resume)
    net = torch.nn.Sequential(torch.nn.Linear(200, 101), torch.nn.Tanh(), torch.nn.Linear(101, 1))
    fully_shard(net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(net.parameters(), lr=1.0 if resume else 0.01)

    def step():
        optimizer.zero_grad()
        (loss := net(random(8, 200) / 50).square().mean()).backward()
        optimizer.step()
        return loss.item()

    step()
    state = dict(zip(("model", "optimizer"), get_state_dict(net, optimizer), strict=True))
    if resume:
        load(state, store)
        set_state_dict(
            net, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    else:
        dcp_save(state, store)
    step()
    return step()


def test_fsdp2_training_resumes_on_other_ranks(store):
    expected = run(2, train, store, False)[0]
    assert run(3, train, store, True) == pytest.approx([expected] * 3, rel=1e-4)


def save_asynchronously(store, checkpointer):
    writer = StorageWriter(store, "unused")
    for seed in range(2):
        state = {**sharded({"w": random(400, 200, seed=seed)}), "step": seed}
        future = dcp.async_save(
            state,
            checkpoint_id=f"step/{seed}",
            storage_writer=writer,
            async_checkpointer_type=checkpointer,
        )
        state["w"].zero_()
        future.result()


@pytest.mark.parametrize("checkpointer", list(AsyncCheckpointerType), ids=lambda each: each.value)
def test_async_save(store, checkpointer):
    with Job(2, save_asynchronously, store, checkpointer) as job:
        job.expect("returned")
        assert store.names() == ["step/0", "step/1"]
        for seed in range(2):
            expected = {"w": random(400, 200, seed=seed), "step": seed}
            assert_same(store.load(f"step/{seed}"), expected)


def save_with_cached_plans(store):
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for seed in range(3):
        dcp_save(sharded({"w": random(400, 200, seed=seed)}), store, str(seed), planner=planner)


def test_cached_plans(store):
    run(2, save_with_cached_plans, store)
    for seed in range(3):
        assert_same(store.load(str(seed)), {"w": random(400, 200, seed=seed)})


def misuse(store, elsewhere):
    state, rank = sharded({"w": random(400, 200)}), dist.get_rank()
    with pytest.raises(ValueError, match="use_collectives=False is not supported"):
        dcp_save(state, store, use_collectives=False)
    with fails_with(MismatchError, "the shards of 'w' do not cover it"):
        dcp_save(state, store, no_dist=True)
    with fails_with(MismatchError, "rank 1 saves as 'c1', but the coordinator as 'c0'"):
        dcp_save(state, store, f"c{rank}")
    with fails_with(RuntimeError, "the ranks do not share one store"):
        dcp_save(sharded({"w": random(400, 200, seed=1)}), [store, elsewhere][rank])


def test_a_save_that_would_not_be_whole_is_refused(store, tmp_path):
    run(2, misuse, store, elsewhere := Store(tmp_path / "elsewhere"))
    assert store.names() == elsewhere.names() == []


def stepped():
    for tensor in (tensors := model()).values():
        tensor.view(-1)[::500] += 1
    return tensors


def save_a_step(store):
    state = {"model": sharded(stepped(), COLUMNS), **common()}
    dcp.save(state, storage_writer=StorageWriter(store, "next", base="c"))
    with fails_with(NotFoundError, "'none'"):
        dcp.save(state, storage_writer=StorageWriter(store, "other", base="none"))


def test_ranks_patch_their_shards_against_a_base(saved, tmp_path):
    saved.push(store := Store(tmp_path), "c")
    before = store.stats().stored_bytes
    run(2, save_a_step, store)
    assert store.stats().stored_bytes - before < 0.01 * store.info("next").nbytes
    store.delete("c")
    store.gc()
    assert_same(load({"model": blank(model())}, store, "next")["model"], stepped())
