import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src import compilation_cache

from casstore import Store
from casstore.integrations.jax import install
from tests.cache.helpers import bytes_on_disk, entry_files
from tests.helpers import flip, run_python

PROGRAM = """
    import sys, warnings, jax, numpy as np
    from casstore.integrations.jax import install
    warnings.simplefilter("error")
    install(sys.argv[1])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
    assert jax.jit(lambda x: x @ x + 1)(np.ones((2, 2), np.float32)).tolist() == [[3, 3]] * 2
    print(events.count("cache_hits"), events.count("cache_misses"))
"""


def test_a_second_process_hits_and_damage_means_a_recompile(store):
    def hits_and_misses():
        return run_python(PROGRAM, store.location).stdout.split()

    assert hits_and_misses() == ["0", "1"]
    assert hits_and_misses() == ["1", "0"]
    [entry] = entry_files(store)
    flip(entry, -100)
    assert not store.check().ok
    assert hits_and_misses() == ["0", "1"]
    assert store.check().ok


@pytest.fixture
def configure(monkeypatch):
    """Sets JAX's options, and afterwards leaves JAX as it was."""
    before = {name: value for name, value in jax.config.values.items() if "_cache" in name}
    monkeypatch.setattr(compilation_cache, "get_file_cache", compilation_cache.get_file_cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    yield jax.config.update
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def compile_programs(count):
    for number in range(count):
        assert jax.jit(lambda x, number=number: x + number)(np.float32(1)).item() == number + 1


def test_it_takes_over_from_a_cache_in_use_and_gives_way_again(configure, store, tmp_path):
    configure("jax_compilation_cache_dir", str(tmp_path / "before"))
    compilation_cache.reset_cache()
    compile_programs(1)
    install(tmp_path / "unused")
    install(store)
    Path(store.location, "xla_gpu_per_fusion_autotune_cache_dir").mkdir()
    compile_programs(2)
    configure("jax_compilation_cache_dir", str(tmp_path / "after"))
    compilation_cache.reset_cache()
    compile_programs(1)
    store.gc()
    assert (len(store.names("jax")), Store(tmp_path / "unused").names()) == (2, [])
    assert store.check().ok
    assert [len(list(tmp_path.glob(f"{at}/*-cache"))) for at in ("before", "after")] == [1, 1]


@pytest.mark.parametrize(
    ("option", "max_bytes", "entries"),
    [(-1, None, 5), (0, None, 0), (25_000, None, 2), (25_000, 35_000, 3)],
)
def test_size_limits(configure, store, option, max_bytes, entries):
    install(store.location, max_bytes=max_bytes)
    configure("jax_compilation_cache_max_size", option)
    cache, _ = compilation_cache.get_file_cache(store.location)
    for key in "abcde":
        cache.put(key, bytes(10_000))
    assert len(store.names()) == entries
    assert cache.get("e") == (bytes(10_000) if entries else None)


def test_real_programs_are_evicted(configure, store):
    install(store)
    compile_programs(5)
    limit = bytes_on_disk(store) // 2
    install(store, max_bytes=limit)
    compile_programs(6)
    assert limit / 2 < bytes_on_disk(store) <= limit


@pytest.mark.newest
def test_check_contents(configure, store):
    def entry(program):
        combined = compilation_cache.combine_executable_and_time(program, 1)
        return compilation_cache.compress_executable(combined)

    install(store)
    compilation_cache.get_file_cache(store.location)[0].put("key", entry(b"one"))
    configure("jax_compilation_cache_check_contents", True)
    cache, _ = compilation_cache.get_file_cache(store.location)
    assert cache.get("key") is None
    with pytest.raises(compilation_cache.CacheVerificationError):
        cache.put("key", entry(b"two"))


def test_bad_arguments(configure, store):
    with pytest.raises(ValueError, match="negative"):
        install(store, max_bytes=-1)
    with pytest.raises(ValueError, match="empty"):
        install("")
    assert jax.config.jax_compilation_cache_dir is None
    install(store)
    cache, _ = compilation_cache.get_file_cache(store.location)
    for call in (lambda: cache.get(""), lambda: cache.put("", b"")):
        with pytest.raises(ValueError, match="key cannot be empty"):
            call()


MOVES = {
    "has no get_file_cache": lambda patch: patch.delattr(compilation_cache, "get_file_cache"),
    "has no CacheInterface": lambda patch: patch.delattr(compilation_cache, "CacheInterface"),
    "no longer calls": lambda patch: patch.delattr(compilation_cache, "_initialize_cache"),
    "no longer takes": lambda patch: patch.setattr(compilation_cache, "get_file_cache", divmod),
    "jax._src": lambda patch: patch.setitem(sys.modules, compilation_cache.__name__, None),
    "now needs size": lambda patch: patch.setattr(
        compilation_cache.CacheInterface, "__abstractmethods__", frozenset({"get", "put", "size"})
    ),
}


@pytest.mark.parametrize("reason", MOVES)
def test_a_moved_hook_is_a_clear_error(configure, tmp_path, reason):
    with pytest.MonkeyPatch.context() as patch:
        MOVES[reason](patch)
        with pytest.raises(RuntimeError, match=f"JAX {jax.__version__}: .*{reason}"):
            install(tmp_path / "store")
    assert jax.config.jax_compilation_cache_dir is None
    assert not (tmp_path / "store").exists()
