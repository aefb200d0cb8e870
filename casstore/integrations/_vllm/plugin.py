"""The classes that vLLM calls. They only connect it to a `ServedModel`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

from casstore.errors import MismatchError, UnsupportedValueError
from casstore.integrations._vllm.served import Options, ServedModel, name_in
from casstore.integrations._vllm.workers import Workers

NAME = "casstore"

_logger = init_logger(f"vllm.{NAME}")
# Each model's path and step. A loader cannot keep them, since vLLM makes a new one to reload.
_served = WeakKeyDictionary[torch.nn.Module, tuple[str, ServedModel]]()


def _serve(model: torch.nn.Module, model_config: Any, options: Options, *, staged: bool) -> None:
    config = json.loads(model_config.hf_config.to_json_string(use_diff=False))
    names = dict(model.named_parameters(remove_duplicate=False)).keys()
    shared = names - dict(model.named_parameters()).keys()
    if any(name.endswith("lm_head.weight") for name in shared):
        config["tie_word_embeddings"] = True  # vLLM may tie them after it has loaded equal ones
    groups = (group.cpu_group for group in (get_tp_group(), get_pcp_group(), get_pp_group()))
    served = ServedModel(options, config, Workers(*groups), staged=staged)
    _served[model] = model_config.model, served


class Loader(DefaultModelLoader):  # type: ignore[misc]
    """Reads weights from a store, in place of the files at the path that vLLM was started with."""

    def __init__(self, load_config: Any) -> None:
        self._options = Options.parse(load_config.model_loader_extra_config)
        super().__init__(replace(load_config, load_format="auto", model_loader_extra_config={}))

    def download_model(self, model_config: Any) -> None:
        """Do nothing, because the weights are fetched while they are loaded."""

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        # vLLM unties the embeddings if the files beside the config have a head, but those files
        # are not the ones being loaded.
        if model_config.word_embeddings_untied_by_checkpoint and not _is_draft(model_config):
            model_config.word_embeddings_untied_by_checkpoint = False
            for config in (model_config.hf_config, model_config.hf_config.get_text_config()):
                config.tie_word_embeddings = True
        return super().create_model(vllm_config, model_config, prefix)

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        if not _is_draft(model_config) and model not in _served:
            transfer = get_current_vllm_config().weight_transfer_config
            is_updated = getattr(transfer, "backend", None) == NAME
            _serve(model, model_config, self._options, staged=is_updated)
        super().load_weights(model, model_config)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        # A draft model may have the path of its target, and `reload_weights` may give a new path.
        owners = _served if _is_draft(model_config) else {model}.intersection(_served)
        if (served := dict(_served[each] for each in owners).get(model_config.model)) is None:
            yield from super().get_all_weights(model_config, model)
            return
        _logger.info("Loading %s from %s", served.name, served.options.store)
        yield from served.weights()
        for source in getattr(model, "secondary_weights", ()):
            yield from self._get_weights_iterator(source)

    def track_weights_loading(self, model: Any, loaded: Any, quantized: bool = False) -> None:
        """Also require the weights of linear layers and embeddings, which vLLM's check exempts."""
        if model in _served and not quantized:
            kinds = LinearBase, VocabParallelEmbedding
            for name, _ in model.named_parameters():
                layer, _, field = name.rpartition(".")
                is_needed = field == "weight" and isinstance(model.get_submodule(layer), kinds)
                if is_needed and name not in loaded:
                    raise MismatchError(f"{_served[model][1].name!r} has no weights for {name}")
        super().track_weights_loading(model, loaded, quantized)


def _is_draft(model_config: Any) -> bool:
    return bool(model_config.runner_type == "draft")


class Engine(WeightTransferEngine):  # type: ignore[misc]
    """Brings a running model to a stored step. One `update_weights` call is a whole update."""

    supports_draft_weight_update = False

    def parse_init_info(self, init_dict: dict[str, Any]) -> Options | None:
        return Options.parse(init_dict) if init_dict or self.model not in _served else None

    def init_transfer_engine(self, init_info: Options | None) -> None:
        if init_info is not None:
            _serve(self.model, self.model_config, init_info, staged=True)

    def parse_update_info(self, update_dict: dict[str, Any]) -> str:
        return name_in(update_dict)

    def start_weight_update(self) -> None:
        """Do nothing, so that the model is untouched until a step has been verified."""

    def receive_weights(self, update_info: str) -> None:
        if self.model not in _served:
            raise ValueError(
                "there is no store to update from: start vLLM with --load-format casstore, or "
                'call init_weight_transfer_engine with {"store": ..., "name": ...}'
            )
        if getattr(self.model, "secondary_weights", ()):
            raise UnsupportedValueError(
                "a model with weights from several sources cannot be updated"
            )
        _, served = _served[self.model]
        served.advance(update_info)
        reload_weights_from_iterator(self.vllm_config, self.model, served.weights(), True)
        _logger.info("Updated the model to %s", served.name)

    def finish_weight_update(self) -> None:
        """Do nothing, because `receive_weights` has finished the update."""

    def shutdown(self) -> None:
        if self.model in _served:
            _served[self.model][1].close()
