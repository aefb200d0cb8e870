"""Finds the model in a stored value: its weights by checkpoint name, its config and tokenizer."""

from functools import cached_property
from typing import Any

from casstore import Store
from casstore._core import Branch, Repository, Request, Snapshot, load_tree, path_of
from casstore.errors import FormatError
from casstore.interop import _model_config, _model_files, _model_weights
from casstore.interop._folders import ADAPTER_CONFIG
from casstore.interop._foreign import describe_pointer
from casstore.interop._model_files import CONFIG, Files
from casstore.interop._step_names import resolve_name
from casstore.store import Key


class StoredModel:
    """The model in one version of a value. `given` has files that replace the value's own."""

    def __init__(self, snapshot: Snapshot, key: Key | None, given: Files) -> None:
        self.snapshot, self.name = snapshot, snapshot.name
        path = None if key is None else path_of(key)
        found = _model_weights.find(snapshot, path)
        self._files = _model_files.merge(_model_files.in_value(snapshot, found.path), given)
        self.stem = found.stem
        """The name of the weights file without its suffix, such as `model`."""
        self.weights = found.weights
        self.is_adapter = self.stem == _model_weights.ADAPTER_STEM
        self.tied: dict[str, str] = {}
        """The names that are left out of `weights`, each with the weight that it equals."""
        self.config: dict[str, Any] | None = None
        """The content of `config.json`, or of an adapter's `adapter_config.json`."""
        self.config_name = ADAPTER_CONFIG if self.is_adapter else CONFIG
        self._files.pop(CONFIG if self.is_adapter else ADAPTER_CONFIG, None)
        if self.config_name in self._files:
            self.config = _model_files.parse_config(self.config_name, self._files)
        if self.config is not None and not self.is_adapter:
            # `save_pretrained` writes a config that fits. Any other may be from another model.
            if CONFIG in given or not found.is_from_file:
                _model_config.check_fit(self.name, path or found.path, self.config, self.weights)
                _model_config.complete(self.config, self.weights)
            self.config.pop("transformers_weights", None)  # it names a file of the source
            self.tied = _model_config.settle_ties(snapshot, self.config, self.weights)
            self.weights = {k: node for k, node in self.weights.items() if k not in self.tied}

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The config, the tokenizer and the like, by relative path."""
        files = {name: read() for name, read in self._files.items()}
        for name, content in files.items():
            if (pointer := describe_pointer(content)) is not None:
                raise FormatError(f"the model's {name} is {pointer}")
        if self.config is not None:
            files[self.config_name] = _model_files.encode_json(self.config)
        return files

    def load(self, names: list[str], **options: Any) -> dict[str, Any]:
        """Load whole weights, with the options of `Store.load`."""
        root = Branch("dict", {name: self.weights[name] for name in names})
        loaded: dict[str, Any] = load_tree(self.snapshot, root, Request(**options))
        return loaded


def open_model(store: Store, name: str, key: Key | None = None, config: Any = None) -> StoredModel:
    """Return the model in the current version of `name`. The options are `export_model`'s."""
    given = _model_files.given(store, config)
    return Repository.of(store).read(
        resolve_name(store, name), lambda snapshot: StoredModel(snapshot, key, given)
    )
