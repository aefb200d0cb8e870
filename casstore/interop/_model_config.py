"""Checks that a config describes the weights, and corrects what the weights decide.

transformers fills a missing weight with random numbers and skips an unknown one, with only a
warning. So a config that does not fit would give a model that loads, and is wrong.
"""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

from casstore._core import Snapshot, Tensor
from casstore.errors import MismatchError
from casstore.interop._shared import have_same_content

FLOATS = ("float16", "bfloat16", "float32", "float64")
_TIES = "tie_word_embeddings"
_HEAD = re.compile(
    r"(^|\.)(lm_head|embed_out|proj_out|vocab_projector|(lm_head|predictions)\.decoder)\.weight$"
)
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|shared)\.weight$")
_DECODER_LAYER = re.compile(r"(?:model\.|transformer\.|gpt_neox\.)?(?:layers|h)\.(\d+)\.")
_DECODER_EMBEDDINGS = ("model.embed_tokens.weight", "transformer.wte.weight")


def check_fit(name: str, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Raise if a language model's config and weights differ in a way that their names show."""
    if any(key in config for key in ("text_config", "vision_config", "llm_config", "decoder")):
        return  # the sizes are those of a submodel
    problem = None
    layers = {int(match[1]) for key in weights if (match := _DECODER_LAYER.match(key))}
    count = config.get("num_hidden_layers", config.get("n_layer"))
    embedding = next((weights[key] for key in _DECODER_EMBEDDINGS if key in weights), None)
    heads = [key for key in weights if _HEAD.search(key)]
    is_causal = any(str(each).endswith("ForCausalLM") for each in config.get("architectures") or ())
    outer = [key.removesuffix(".lm_head.weight") for key in heads if ".lm_head.weight" in key]
    if layers and type(count) is int:
        spare = config.get("num_nextn_predict_layers") or 0
        if len(layers) not in (count, count + spare) or max(layers) >= len(layers):
            problem = f"it has {count} layers, and the weights have {len(layers)}"
    if embedding is not None:
        tokens = embedding.spec.shape[0]
        if config.get("vocab_size", tokens) != tokens:
            problem = f"its vocab_size is {config['vocab_size']}, and the weights have {tokens}"
        elif is_causal and config.get(_TIES) is False and not heads:
            problem = "it needs an lm_head.weight, which the weights lack"
    if problem is not None:
        raise MismatchError(f"the config does not fit {name!r}: {problem}")
    if outer and not layers:
        raise MismatchError(
            f"in {name!r}, the model is the module {outer[0]!r} beside other weights: add that "
            f"to the key, as in key=('model', {outer[0]!r}) or --key model/{outer[0]}"
        )


def complete(config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Fill in what `save_pretrained` would: the weights' dtype, and the model's class."""
    sizes = Counter[str]()
    for spec in (tensor.spec for tensor in weights.values()):
        if spec.dtype in FLOATS:
            sizes[spec.dtype] += spec.nbytes
    if sizes and "quantization_config" not in config:
        set_dtype(config, sizes.most_common(1)[0][0])
    if not config.get("architectures") and "lm_head.weight" in weights:  # vLLM needs the class
        with suppress(ImportError, KeyError):
            from transformers.models.auto import modeling_auto as auto

            classes = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
            if config.get("is_encoder_decoder"):
                classes = auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
            config["architectures"] = [classes[config["model_type"]]]


def set_dtype(config: dict[str, Any], dtype: str) -> None:
    """Record the dtype in which the model is loaded by default, in the submodels too."""
    for key in {"dtype", "torch_dtype"} & config.keys() or {"dtype"}:
        config[key] = dtype
    for key, inner in config.items():
        if key.endswith("_config") and isinstance(inner, dict) and "model_type" in inner:
            set_dtype(inner, dtype)


def settle_ties(
    snapshot: Snapshot, config: dict[str, Any], weights: dict[str, Tensor]
) -> dict[str, str]:
    """Return the output heads that the loader restores from an embedding, with that embedding.

    A head that differs from the embedding was not tied in training, so the config must not tie it.
    A config without the setting has its class's default. Keeping both is right for any default.
    """
    tied = {}
    embeddings = [key for key in weights if _EMBEDDING.search(key)]
    for head in filter(_HEAD.search, weights):
        alike = [key for key in embeddings if weights[key].spec == weights[head].spec]
        same = (key for key in alike if have_same_content(snapshot, weights[key], weights[head]))
        if (embedding := next(same, None)) is not None:
            if config.get(_TIES) is True:
                tied[head] = embedding
        elif alike and not config.get("is_encoder_decoder"):  # there, it also sets a scale
            config[_TIES] = False
    return tied
