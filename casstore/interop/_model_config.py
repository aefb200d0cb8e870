"""Checks that a config describes the weights, and corrects what the weights decide.

transformers fills a missing weight with random numbers and skips an unknown one, with only a
warning. So a config that does not fit would give a model that loads, and is wrong.
"""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

from casstore._core import Path, Snapshot, Tensor
from casstore.errors import MismatchError
from casstore.interop._shared import have_same_content

FLOATS = ("float16", "bfloat16", "float32", "float64")
_LM_HEAD = "lm_head.weight"
_TIES = "tie_word_embeddings"
_HEAD = re.compile(
    r"(^|\.)(lm_head|embed_out|proj_out|vocab_projector|(lm_head|predictions)\.decoder)\.weight$"
)
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|shared)\.weight$")
_DECODER_LAYER = re.compile(r"(?:model\.|transformer\.|gpt_neox\.)?(?:layers|h)\.(\d+)\.")
_DECODER_EMBEDDINGS = {"model.embed_tokens.weight", "embed_tokens.weight", "transformer.wte.weight"}


def check_fit(name: str, key: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Raise if a language model's config and weights differ in a way that their names show."""
    is_plain = all(t.spec.dtype in FLOATS and "scale" not in each for each, t in weights.items())
    if config.get("quantization_config") and is_plain:
        raise MismatchError(
            f"the config does not fit {name!r}: it has a quantization_config, and the weights are "
            "not quantized"
        )
    if _submodels(config):
        return  # its sizes may be those of any of them
    outer = [each.removesuffix(f".{_LM_HEAD}") for each in weights if each.endswith(f".{_LM_HEAD}")]
    if outer and not any(map(_DECODER_LAYER.match, weights)):
        inner = (*key, outer[0])
        raise MismatchError(
            f"in {name!r}, the model is the module {outer[0]!r} beside other weights: choose it "
            f"with key={inner}, or the command's --key {'/'.join(map(str, inner))}"
        )
    if (problem := _describe_misfit(config, weights)) is not None:
        raise MismatchError(f"the config does not fit {name!r}: {problem}")


def _describe_misfit(config: dict[str, Any], weights: dict[str, Tensor]) -> str | None:
    layers = {int(match[1]) for key in weights if (match := _DECODER_LAYER.match(key))}
    count = config.get("num_hidden_layers", config.get("n_layer"))
    if type(count) is int and (layers or not any(re.search(r"\d", key) for key in weights)):
        counts = count, count + (config.get("num_nextn_predict_layers") or 0)
        if len(layers) not in counts or layers != set(range(len(layers))):
            return f"it has {count} layers, and the weights have {len(layers)}"
    has_head, is_tied = any(map(_HEAD.search, weights)), config.get(_TIES)
    is_causal = any(str(each).endswith("ForCausalLM") for each in config.get("architectures") or ())
    has_embedding = any(re.search("emb|wte", key) for key in weights)
    if layers and is_causal and not has_embedding and not (has_head and is_tied):
        return "it needs an embedding, which the weights lack"
    for key in _DECODER_EMBEDDINGS & weights.keys():
        if (tokens := weights[key].spec.shape[0]) != config.get("vocab_size", tokens):
            return f"its vocab_size is {config['vocab_size']!r}, and the weights have {tokens}"
        if is_causal and is_tied is False and not has_head:
            return f"it needs an {_LM_HEAD}, which the weights lack"
    return None


def complete(config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Fill in what `save_pretrained` would: the weights' dtype, and the model's class."""
    sizes = Counter[str]()
    for spec in (tensor.spec for tensor in weights.values()):
        if spec.dtype in FLOATS:
            sizes[spec.dtype] += spec.nbytes
    if sizes and not config.get("quantization_config"):
        set_dtype(config, sizes.most_common(1)[0][0])
    has_tied_head = config.get(_TIES) and all(key.startswith("model.") for key in weights)
    if not config.get("architectures") and (_LM_HEAD in weights or has_tied_head):  # for vLLM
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
    for inner in _submodels(config):
        set_dtype(inner, dtype)


def _submodels(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the configs inside a config, such as those of a text model and a vision model."""
    return [
        inner
        for key, inner in config.items()
        if isinstance(inner, dict)
        if "model_type" in inner or key in ("text_config", "vision_config")
    ]


def settle_ties(
    snapshot: Snapshot, config: dict[str, Any], weights: dict[str, Tensor]
) -> dict[str, str]:
    """Return the output heads that the loader restores from an embedding, with that embedding.

    A head that differs from the embedding was not tied in training, so the config must not tie it.
    If it is not known whether the config ties them, both stay, which is right in either case.
    """
    if config.get(_TIES) is False:
        return {}
    # transformers 4 left the setting out where it was true. GPT-2's configs are older still.
    version, kind = str(config.get("transformers_version")), config.get("model_type")
    is_tied = config.get(_TIES, version.startswith("4.") or kind == "gpt2") is True
    tied = {}
    embeddings = [key for key in weights if _EMBEDDING.search(key)]
    for head in filter(_HEAD.search, weights):
        alike = [key for key in embeddings if weights[key].spec == weights[head].spec]
        same = (key for key in alike if have_same_content(snapshot, weights[key], weights[head]))
        if (embedding := next(same, None)) is not None:
            if is_tied:
                tied[head], config[_TIES] = embedding, True
        elif alike and not config.get("is_encoder_decoder"):  # there, it also sets a scale
            config[_TIES] = False
    return tied
