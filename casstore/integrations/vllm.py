"""A plug-in for vLLM: the load format `casstore`, and the weight-transfer backend `casstore`."""

import warnings
from functools import cache

__all__ = ["register"]


@cache
def register() -> None:
    """Register both with vLLM, which calls this through an entry point when it starts."""
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.model_executor.model_loader import register_model_loader

        from casstore.integrations._vllm.plugin import NAME, Engine, Loader
    except ImportError as error:  # raising would also stop the programs that do not use casstore
        warnings.warn(f"casstore's plug-in needs vLLM 0.36: {error}", RuntimeWarning, stacklevel=1)
    else:
        register_model_loader(NAME)(Loader)
        WeightTransferEngineFactory.register_engine(NAME, Engine)
