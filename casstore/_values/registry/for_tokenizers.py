"""Codecs for the output of Hugging Face's tokenizers and processors.

Each imports its package only to decode, because `tokenizers` is used without `transformers` too.
"""

import importlib
from typing import Any

from casstore._values.registry.base import Codec
from casstore.errors import UnsupportedValueError


def _class(package: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(package), name)
    except ModuleNotFoundError as error:
        raise UnsupportedValueError(f"a stored {name} needs {error.name}: install it") from None


def _decode_encoding(state: bytes) -> Any:
    encoding = _class("tokenizers", "Encoding")()
    encoding.__setstate__(state)  # JSON
    return encoding


def _encode_batch(batch: Any) -> dict[str, Any]:
    """Keep the encodings too, which answer `word_ids()` and the like."""
    return {"data": batch.data, "encodings": batch.encodings, "sequences": batch.n_sequences}


def _decode_batch(parts: dict[str, Any]) -> Any:
    cls = _class("transformers", "BatchEncoding")
    return cls(parts["data"], parts["encodings"], n_sequences=parts["sequences"])


_BY_CLASS_NAME = {
    "Encoding": Codec(
        "casstore.tokenizers.Encoding", None, lambda each: each.__getstate__(), _decode_encoding
    ),
    "BatchEncoding": Codec(
        "casstore.transformers.BatchEncoding", None, _encode_batch, _decode_batch, "container"
    ),
    "BatchFeature": Codec(
        "casstore.transformers.BatchFeature",
        None,
        lambda batch: {"data": batch.data},
        lambda parts: _class("transformers", "BatchFeature")(parts["data"]),
        "container",
    ),
}

CODECS = {codec.name: codec for codec in _BY_CLASS_NAME.values()}


def codec_of(value: Any) -> Codec | None:
    return _BY_CLASS_NAME.get(type(value).__name__)
