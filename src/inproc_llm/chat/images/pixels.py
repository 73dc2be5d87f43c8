"""Pillow's part: from any image to the upright RGB pixels that a model is shown."""

from __future__ import annotations

import contextlib
import hashlib
import io
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from ...errors import InvalidRequestError
from .. import limits

# Pillow reads many more, and runs another program for one of them.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_LOW_DETAIL_SIDE = 512
_THUMBNAIL_SIDE = 128


class _Png(bytes):
    """A file that stands for a Pillow image in `reply.messages`, and is short when printed."""

    def __repr__(self) -> str:
        return f"<PNG file of {len(self):,} bytes>"

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


def decode(data: bytes) -> Image.Image:
    with _reporting_damage():
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(image)
        # An MPO is a camera's JPEG, with a preview or a depth map as further frames.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise InvalidRequestError(
                f"This {image.format} file has several frames or pages, and video is not "
                "supported. Give each one that you want as a PIL image."
            )
    return to_rgb(image)


def to_rgb(image: Image.Image) -> Image.Image:
    """Takes an image that nobody else uses, and may change it."""
    _check_size(image)
    if image.mode in ("I", "F"):
        raise InvalidRequestError(
            f"Its pixels are 32-bit numbers (mode {image.mode}), of unknown range. Scale them to 8 "
            "or 16 bits."
        )
    with _reporting_damage():
        image.load()
        # Pillow turns the pixels and then writes the other tags anew, which fails if a camera gave
        # one the wrong type. Tags that cannot be read at all mean no rotation, as in a viewer.
        with contextlib.suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):
            # Pillow would clip these at 255. It keeps the high byte of 16-bit colours, as here.
            image = image.convert("I").point(lambda value: value / 256).convert("L")
            if "transparency" in image.info:
                image.info["transparency"] //= 256
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image if image.mode == "RGB" else image.convert("RGB")
    image.info = {}
    return image


def at_detail(image: Image.Image, is_low: bool) -> Image.Image:
    return _fitted(image, _LOW_DETAIL_SIDE) if is_low else image


def digest(image: Image.Image) -> bytes:
    """The same for the same pixels, whatever file they came in."""
    hashed = hashlib.sha256(f"{image.width} {image.height} ".encode())
    hashed.update(image.tobytes())
    return hashed.digest()


def to_png(image: Image.Image) -> bytes:
    return _Png(_saved(image, "PNG", compress_level=1))


def thumbnail(image: Image.Image) -> bytes:
    return _saved(_fitted(image, _THUMBNAIL_SIDE), "JPEG")


def _fitted(image: Image.Image, side: int) -> Image.Image:
    scale = side / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image if scale >= 1 else image.resize(size, reducing_gap=2)


def _saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _check_size(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= limits.MAX_IMAGE_PIXELS:
        raise InvalidRequestError(
            f"It has {image.width:,} by {image.height:,} pixels, but the limit is from 1 to "
            f"{limits.MAX_IMAGE_PIXELS:,} in all."
        )


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(
            "It is not a PNG, JPEG, WebP, GIF, BMP or TIFF file, or its start is damaged. If "
            "Pillow can open it, give the PIL image."
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InvalidRequestError(f"It is past the limit on pixels. {error}") from None
    except Exception as error:  # Pillow's readers raise many kinds.
        raise InvalidRequestError(f"It is damaged, and cannot be decoded: {error}.") from None
