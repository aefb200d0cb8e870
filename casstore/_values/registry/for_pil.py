"""The codec for Pillow's images, which are stored as their pixels."""

from numbers import Rational
from typing import Any

from PIL import Image

from casstore._values.registry.base import Codec
from casstore.errors import UnsupportedValueError


def _plain(value: Any) -> Any:
    """Convert the classes in which Pillow gives a file's fractions and texts."""
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if isinstance(value, Rational) and not isinstance(value, int):
        return float(value)
    return str.__str__(value) if isinstance(value, str) else value


def _encode(image: Image.Image) -> dict[str, Any]:
    if getattr(image, "is_animated", False):
        raise UnsupportedValueError(
            "the image has several frames, and all but one would be lost: save a copy() of each"
        )
    pixels = image.tobytes()  # first, because it loads the file, which may change the rest
    palette_mode = image.palette.mode if image.palette else None
    return {
        "mode": image.mode,
        "size": image.size,
        "pixels": pixels,
        "palette": palette_mode and (bytes(image.getpalette(palette_mode) or ()), palette_mode),
        "info": {name: _plain(value) for name, value in image.info.items()},
        "format": image.format,
    }


def _decode(parts: dict[str, Any]) -> Image.Image:
    image = Image.frombytes(parts["mode"], parts["size"], parts["pixels"])
    if parts["palette"]:
        image.putpalette(*parts["palette"])
    image.info, image.format = parts["info"], parts["format"]
    return image


_IMAGE = Codec("casstore.PIL.Image", Image.Image, _encode, _decode)

CODECS = {_IMAGE.name: _IMAGE}


def codec_of(value: Any) -> Codec | None:
    return _IMAGE if isinstance(value, Image.Image) else None
