"""A library outside its supported range gets one clear error."""

import importlib

import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from accelerate import Accelerator

from casstore import UnsupportedValueError
from casstore._runtime.versions import SUPPORTED
from casstore.integrations import jax as jax_cache
from casstore.integrations.lightning import CheckpointIO
from casstore.integrations.transformers import attach, from_pretrained
from tests.helpers import ROOT
from tests.integrations.test_transformers import trainer_for

USES = {
    "transformers": ("4.56.2", "6.0.0.dev0", lambda store, trainer: attach(trainer, store, "run")),
    "accelerate": ("1.9.0", "2.0.0rc1", lambda store, _: attach(Accelerator(), store, "run")),
    "torch": (
        "2.6.0+cpu",
        "3.0.0",
        lambda store, _: from_pretrained(transformers.AutoModel, store, "a"),
    ),
    "lightning": ("2.4.0", "3.0.0", lambda store, _: CheckpointIO(store)),
    "jax": ("0.6.2", "1.0.0", lambda store, _: jax_cache.install(store)),
}


@pytest.mark.parametrize("library", USES)
def test_an_integration_names_the_versions_that_it_needs(store, tmp_path, monkeypatch, library):
    *versions, use = USES[library]
    trainer = trainer_for(tmp_path / "out")
    for version in versions:
        monkeypatch.setattr(importlib.import_module(library), "__version__", version)
        with pytest.raises(RuntimeError, match=f"support {library} .*: install '{library}>="):
            use(store, trainer)


def test_an_old_jax_affects_only_its_own_arrays(store, monkeypatch):
    store.save("jax", {"a": jnp.ones(2)})
    monkeypatch.setattr("jax.__version__", "0.6.2")
    for use in (lambda: store.save("b", jnp.ones(2)), lambda: store.load("jax")):
        with pytest.raises(UnsupportedValueError, match=r"jax>=0\.7"):
            use()
    store.save("numpy", store.load("jax", framework="numpy"))
    assert np.array_equal(store.load("numpy")["a"], [1, 1])


def test_the_docs_and_the_make_target_have_the_same_ranges():
    docs, project = (
        (ROOT / "docs/reference/runs.md").read_text(),
        (ROOT / "pyproject.toml").read_text(),
    )
    for library, ((major, minor), limit) in SUPPORTED.items():
        name = library.replace("_", "-")
        assert f"`{name}>={major}.{minor},<{limit}`" in docs
        assert f'"{name}=={major}.{minor}.' in project
