"""Every kind of write, each with what the store must hold before and after it."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from blake3 import blake3

from casstore import Store
from casstore._backends.opening import format_of
from casstore._repository.group_commit import Group
from casstore._runtime.mounts import Mount
from casstore.cache import Cache
from casstore.checkpoints import Checkpoints
from casstore.datasets import Dataset, DatasetWriter, save_dataset
from casstore.interop import import_folder

CHUNK_BYTES = 16 << 10

State = dict[str, bytes]
"""The content of each name, and of each blob under `blob:<digest>`."""


@dataclass
class Step:
    title: str
    act: Callable[[Path], object]
    before: State
    after: State
    set_up: Callable[[Path], object] | None = None
    """Leaves unsynced files behind, as a writer that died would."""
    shares: bool = False
    """Whether it is several calls in one batch, which repeats them alone after an error."""
    is_lenient: bool = False
    """Whether an error may leave it half done, and may be only a warning."""


@contextmanager
def scaled_down() -> Iterator[None]:
    """Small sizes then take the paths of large ones."""
    with (
        patch("casstore._core.Transaction.CHUNK_BYTES", CHUNK_BYTES),
        patch("casstore._core.Flattened.INLINE_BYTES", 1024),
        patch("casstore._repository.blobs.BATCH_BYTES", 128 << 10),
        patch("casstore._backends.directory_writer._BULK_FILES", 4),
        patch("casstore.datasets._generations._CHUNKS_PER_SEGMENT", 1),
        patch("casstore._backends.directory_writer._DIRECT_FROM_BYTES", 4096),
        patch.object(Mount, "on_block_device", True),
        patch.object(Mount, "suits_syncfs", lambda _: True),
    ):
        yield


@contextmanager
def in_memory(otherwise: Path) -> Iterator[Path]:
    """A temporary folder for trials whose syncs need reach no real disk."""
    with TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else otherwise) as at:
        yield Path(at)


@contextmanager
def in_one_batch(group: Group, calls: int) -> Iterator[None]:
    """Have that many calls find the group busy, and start their batch once the last is queued."""
    submit, left = group._batches.submit, itertools.count(calls - 1, -1)
    with (
        patch.object(group, "_running", {"another call"}),
        patch.object(group._batches, "submit", lambda job: next(left) > 0 or submit(job)),
    ):
        yield


def _from_threads(group: Group, calls: list[Callable[[], object]]) -> None:
    with in_one_batch(group, len(calls)), ThreadPoolExecutor(len(calls)) as threads:
        for future in [threads.submit(call) for call in calls]:
            future.result()


def content(seed: int, size: int = 2 * CHUNK_BYTES + 800) -> bytes:
    return np.random.default_rng(seed).standard_normal(size // 4, np.float32).round(1).tobytes()


def nudged(data: bytes, at: int) -> bytes:
    """The same content but for one bit, as a small patch holds."""
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def as_value(data: bytes) -> dict[str, Any]:
    array = np.frombuffer(data, np.float32)
    return {"large": array[:-100], "small": array[-100:]}


def as_content(value: dict[str, Any]) -> bytes:
    return bytes(value["large"]) + bytes(value["small"])


def read_state(store: Store) -> State:
    """A dataset counts once it is complete."""
    state = {"an old marker": b"1"} if format_of(store._repository.backend) == 1 else {}
    for info in map(store.info, store.names()):
        if info.name.startswith("history/"):
            continue
        if info.name.startswith("cached/"):
            data = as_content(store.load(info.name))
            state[f"cached:{data[:8].hex()}"] = data
        elif not info.is_dataset:
            state[info.name] = as_content(store.load(info.name))
        elif info.meta["complete"]:
            state[info.name] = b"".join(Dataset(store, info.name))
    run = Checkpoints(store, "history")
    if steps := run.steps():  # as one entry, since a rollback must be atomic
        state["history"] = b"".join(b"%d %b" % (n, as_content(run.load(n))) for n in steps)
    return state | {f"blob:{digest}": store.get(digest) for digest in store.digests()}


def require_between(found: State, before: State, after: State, where: str) -> None:
    for key in found.keys() | before.keys() | after.keys():
        assert found.get(key) in (before.get(key), after.get(key)), (
            f"{where}: {key} is lost or wrong"
        )


def temporary_files(root: Path) -> list[Path]:
    return list(root.glob("tmp/*/*"))


def _blobs(*datas: bytes) -> dict[str, bytes | None]:
    return {f"blob:{blake3(data).hexdigest()}": data for data in datas}


def _leave_unsynced_chunks(root: Path, data: bytes) -> None:
    repository = Store(root, durable=False)._repository
    large = as_value(data)["large"].tobytes()
    with repository.writer() as writer:
        for start in range(0, len(large), CHUNK_BYTES):
            chunk = large[start : start + CHUNK_BYTES]
            repository.chunks.add(writer, blake3(chunk).hexdigest(), chunk)


def _damage_garbage(root: Path, data: bytes) -> None:
    """Give the first chunk of `data` a bad file in another encoding."""
    _leave_unsynced_chunks(root, data)
    (path,) = root.glob(f"chunks/*/*/{blake3(data[:CHUNK_BYTES]).hexdigest()}")
    path.rename(path.with_suffix(".zst"))


def _save_at_once(store: Store, datas: State) -> None:
    saves = [partial(store.save, name, as_value(data)) for name, data in datas.items()]
    _from_threads(store._saves(), saves)


def _put_at_once(store: Store, datas: list[bytes]) -> None:
    _from_threads(store._puts(), [partial(store.put, data) for data in datas])


def _append(store: Store, data: bytes) -> None:
    with DatasetWriter(store, "dataset", append=True) as writer:
        writer.append(data)


def _import(store: Store, data: bytes) -> None:
    with TemporaryDirectory() as folder:
        for name, array in as_value(data).items():
            Path(folder, name).write_bytes(array.tobytes())
        import_folder(store, "imported", folder)


def _checkpoint(store: Store, step: int, data: bytes) -> None:
    with (
        warnings.catch_warnings(action="ignore"),
        Checkpoints(store, "steps", keep_last=1, deltas=True) as run,
    ):
        run.save(step, as_value(data))


def _go_back(store: Store, step: int, data: bytes | None) -> None:
    """Save `data` as a step of the run "history", or rewind to that step."""
    with warnings.catch_warnings(action="ignore"), Checkpoints(store, "history") as run:
        run.load(1)
        run.rewind(step) if data is None else run.save(step, as_value(data))


def _cache(store: Store, key: int, data: bytes) -> None:
    """There is room for one entry."""
    with warnings.catch_warnings(action="ignore"):
        Cache(store, "cached", max_bytes=3 * len(data) // 2).put(key, as_value(data))


def _downgrade(root: Path) -> None:
    with Store(root)._repository.writer() as writer:
        writer.overwrite_durably([b'{"format": 1}'], "casstore.json")


def _save_into_a_folder_that_came_back(store: Store, data: bytes) -> None:
    """The store has synced the path to a folder. That goes, and comes back with no sync."""
    store.save("back/again/v", as_value(data))
    store.delete("back/again/v")
    Store(store.location).gc()
    Store(store.location)._repository.local.make_folder("names/back.d/again.d")
    store.save("back/again/v", as_value(data))


def steps(seed: int) -> list[Step]:
    """Each step opens the store anew, so that it can lean on no earlier step's memory."""
    a, b, c, d, e, f, g = (content(100 * seed + i) for i in range(7))
    blob, streamed = content(100 * seed + 7, 5000), content(100 * seed + 8, 300_000)
    few, many = ([content(100 * seed + 10 * n + i, 800) for i in range(n)] for n in (2, 5))
    changed = b[:CHUNK_BYTES] + c[CHUNK_BYTES:]
    half_new = content(100 * seed + 9, CHUNK_BYTES + 5000)  # its last chunk ends in mid-block
    pieced, gathered = content(100 * seed + 13), content(100 * seed + 16, CHUNK_BYTES + 800)
    found: list[Step] = []

    def step(title: str, act: Callable[[Store], object], changes: dict, set_up=None, **options):
        before = found[-1].after if found else {}
        after = {key: data for key, data in (before | changes).items() if data is not None}
        found.append(Step(title, lambda root: act(Store(root, **options)), before, after, set_up))

    def save(title: str, name: str, data: bytes, **options: Any) -> None:
        step(title, lambda store: store.save(name, as_value(data)), {name: data}, **options)

    def swap(store: Store) -> None:
        store.save("run/1/a", as_value(changed), if_version=store.info("run/1/a").version)

    def in_background(store: Store) -> None:
        store.save_in_background("later", as_value(d)).result()

    def patched(name: str, data: bytes, base: str, store: Store) -> None:
        store.save(name, as_value(data), base=base)

    def in_bulk(store: Store) -> None:
        with patch("casstore._backends.directory_writer._BULK_FILES", 1):
            store.save("bulk", as_value(half_new))

    def strided(store: Store) -> None:
        value = as_value(gathered)
        store.save("strided", value | {"large": np.repeat(value["large"], 2)[::2]})

    def in_pieces(store: Store) -> None:
        with store.writer("pieces") as writer:
            for key, array in as_value(pieced).items():
                writer[key] = array

    def from_a_source(store: Store) -> None:
        with store.writer("pieces", source="pieces") as writer:
            writer["small"] = as_value(a)["small"]

    save("the first save, which creates the store", "run/1/a", a)
    save("an overwrite", "run/1/a", b)
    step("a conditional save of a partly changed value", swap, {"run/1/a": changed})
    save("a compressed save", "packed", e, compression="zstd")
    step("a background save", in_background, {"later": d})
    save("a save onto unsynced chunks", "heir", f, set_up=lambda r: _leave_unsynced_chunks(r, f))
    step(
        "a save that goes a chunk at a time, partly onto unsynced chunks",
        strided,
        {"strided": gathered},
        set_up=lambda root: _leave_unsynced_chunks(root, gathered[: CHUNK_BYTES + 400]),
    )
    save("a save that repairs a chunk", "mended", g, set_up=lambda r: _damage_garbage(r, g))
    first, second = nudged(e, 0), nudged(nudged(e, 0), CHUNK_BYTES)
    step("a patch", partial(patched, "patched", first, "packed"), {"patched": first})
    step("a patch on a patch", partial(patched, "patched", second, "patched"), {"patched": second})
    step("a copy", lambda store: store.copy("packed", "best/a"), {"best/a": e})
    step("a writer", in_pieces, {"pieces": pieced})
    step("a writer that starts from a value", from_a_source, {"pieces": pieced[:-400] + a[-400:]})
    step("a copy of patches", lambda store: store.copy("patched", "best/b"), {"best/b": second})
    step("a delete", lambda store: store.delete("later"), {"later": None})
    step("gc", lambda store: store.gc(), {})
    step("a put", lambda store: store.put(blob), _blobs(blob))
    step("a put of a few", lambda store: store.put_many(few), _blobs(*few))
    step("a put of many", lambda store: store.put_many(many), _blobs(*many))
    step(
        "a save that shares its syncs, partly onto unsynced chunks",
        in_bulk,
        {"bulk": half_new},
        set_up=lambda root: _leave_unsynced_chunks(root, half_new[: CHUNK_BYTES + 400]),
    )
    # Two have a sync for each file, and five share `syncfs`. The second batch overwrites.
    for round_, count in enumerate((2, 5)):
        seeds = [1000 * (seed + 1) + 100 * round_ + number for number in range(3 * count)]
        batch, saved = (
            {f"{group}/{n % 2}/{n}": content(seeds.pop(), 400 if n else 2000) for n in range(count)}
            for group in ("many/batch", "many/threads")
        )
        put = [content(each, 800) for each in seeds]
        values = {name: as_value(data) for name, data in batch.items()}
        step(f"a save of {count}", partial(Store.save_many, values=values), batch)
        step(f"{count} saves at once", partial(_save_at_once, datas=saved), saved)
        step(f"{count} puts at once", partial(_put_at_once, datas=put), _blobs(*put))
        found[-1].shares = found[-2].shares = True
    gone = dict.fromkeys(name for name in found[-1].after if name.startswith("many/batch/1/"))
    step("a delete of a folder", lambda s: s.delete("many/batch/1", recursive=True), gone)
    step("a stream", lambda s: s.put_stream([streamed]), _blobs(streamed), compression="zstd")
    step("a blob's delete", lambda s: s.delete_blob(s.put(blob)), dict.fromkeys(_blobs(blob)))
    for title, data in (("a dataset", a[:900]), ("a dataset's rewrite", b[:900])):
        step(title, partial(save_dataset, name="dataset", elements=[data]), {"dataset": data})
    step("an append", partial(_append, data=c[:900]), {"dataset": b[:900] + c[:900]})
    sent, sent_blob = content(100 * seed + 11), content(100 * seed + 12, 800)
    other = TemporaryDirectory()  # it lasts as long as the step that names it
    source = Store(other.name)
    source.save("pulled", as_value(sent))
    source.put(sent_blob)
    save_dataset(source, "pulled dataset", [c[:900]])
    step(
        "a pull, partly onto unsynced chunks",
        lambda store: store.pull(other.name),
        {"pulled": sent, "pulled dataset": c[:900]} | _blobs(sent_blob),
        set_up=lambda root: _leave_unsynced_chunks(root, sent[: CHUNK_BYTES + 400]),
    )
    step(
        "gc after an unsynced delete",
        lambda store: store.gc(),
        {"heir": None},
        set_up=lambda root: Store(root, durable=False).delete("heir"),
    )
    imported, trained = content(100 * seed + 14, 5000), content(100 * seed + 15, 5000)
    step("an import of a folder", partial(_import, data=imported), {"imported": imported})
    lenient_from = len(found)
    step("a checkpoint", partial(_checkpoint, step=1, data=trained), {"steps/1": trained})
    step(
        "a checkpoint that is a patch, and prunes",
        partial(_checkpoint, step=2, data=nudged(trained, 0)),
        {"steps/1": None, "steps/2": nudged(trained, 0)},
    )
    versions = [content(100 * seed + 20 + n, 2000) for n in range(5)]

    def history(*numbers: int) -> State:
        return {"history": b"".join(b"%d %b" % (s, versions[n]) for s, n in enumerate(numbers, 1))}

    def trained_for_three_steps(root: Path) -> None:
        Store(root).save_many({f"history/{n}": as_value(versions[n]) for n in (1, 2, 3)})

    go_back = partial(_go_back, step=2, data=versions[4])
    step("a rollback by a save", go_back, history(1, 4), set_up=trained_for_three_steps)
    found[-1].before = found[-1].before | history(1, 2, 3)
    step("a rewind", partial(_go_back, step=1, data=None), history(1))
    old, new = ({f"cached:{data[:8].hex()}": data[:4000]} for data in (a, b))
    step("a cache's entry", partial(_cache, key=1, data=a[:4000]), old)
    step("an entry that evicts", partial(_cache, key=2, data=b[:4000]), new | dict.fromkeys(old))
    step("a cache's clearing", lambda store: Cache(store, "cached").clear(), dict.fromkeys(new))
    step("gc of empty folders", lambda store: store.gc(), {})
    step("an upgrade", lambda store: store.upgrade(), {}, set_up=_downgrade)
    found[-1].before = found[-1].before | {"an old marker": b"1"}
    step(
        "a save into a folder that came back",
        partial(_save_into_a_folder_that_came_back, data=a[:800]),
        {"back/again/v": a[:800]},
    )
    for each in found[lenient_from:]:
        each.is_lenient = True
    return found
