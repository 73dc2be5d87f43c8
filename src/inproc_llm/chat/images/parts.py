"""The ways to write an image in a message, brought into one shape. Nothing is read yet."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import InvalidRequestError
from ...utils import checks
from ...utils.pillow import ImageCopy, is_pillow_image

IMAGE_PARTS = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64", "bytes")
_DETAILS = ("auto", "low", "high", "original")
_SOURCES = "a PIL image, a file's bytes, a Path or a data URL"


@dataclass(frozen=True, eq=False)
class ImagePart:
    """An image as a message gives it."""

    name: str
    """Where it stands, for errors."""
    source: ImageCopy | bytes | os.PathLike[str] | str
    is_base64: bool
    is_low_detail: bool
    given: Mapping[str, Any]

    def as_given(self) -> dict[str, Any]:
        """The part for a next turn. A Pillow image has become a file, which takes less memory."""
        if isinstance(self.source, ImageCopy):
            return self.holding(self.source.content)
        return {key: _picklable(value) for key, value in self.given.items()}

    def holding(self, file: bytes) -> dict[str, Any]:
        """The part with its image's file in it."""
        return {"type": "image", "image": file} | ({"detail": "low"} if self.is_low_detail else {})


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def read_part(name: str, part: Mapping[str, Any]) -> ImagePart:
    fields = _without_none(part)
    del fields["type"]
    # OpenAI nests the URL and its detail. A `datasets` cell nests the bytes and their file's name.
    for key in ("image_url", "image"):
        if isinstance(fields.get(key), Mapping):
            fields |= _without_none(fields.pop(key))
    if "bytes" in fields:
        fields.pop("path", None)
    detail = fields.pop("detail", "auto")
    if not isinstance(detail, str) or detail not in _DETAILS:
        raise checks.invalid(f"The detail of {name}", " or ".join(map(repr, _DETAILS)), detail)
    for key in fields:
        if key not in _SOURCE_KEYS:
            raise InvalidRequestError(
                f"{name} has {key!r}, which is not supported. An image part has the image itself, "
                "and may have a 'detail'. The image processor's settings go in mm_processor_kwargs."
            )
    if len(fields) != 1:
        raise InvalidRequestError(
            f"{name} must hold one image, but has {' and '.join(map(repr, fields)) or 'none'}. "
            f"Write {{'type': 'image', 'image': x}}, where x is {_SOURCES}."
        )
    [(key, source)] = fields.items()
    return ImagePart(name, _checked_source(name, source), key == "base64", detail == "low", part)


def _picklable(value: Any) -> Any:
    """A reply keeps the part, and neither a view of memory nor an `os.DirEntry` can be pickled."""
    if isinstance(value, Mapping):
        return {key: _picklable(inner) for key, inner in value.items()}
    if isinstance(value, os.PathLike):
        return Path(value)
    return bytes(value) if isinstance(value, memoryview) else value


def _without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    """In a Parquet file each part has the keys of all parts, with None for those that it lacks."""
    return {key: value for key, value in fields.items() if value is not None}


def _checked_source(name: str, source: Any) -> ImageCopy | bytes | os.PathLike[str] | str:
    if isinstance(source, ImageCopy | bytes | os.PathLike | str):
        return source
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    if not is_pillow_image(source):
        hint = " For an array, call `PIL.Image.fromarray`." if hasattr(source, "ndim") else ""
        raise InvalidRequestError(
            f"The image of {name} must be {_SOURCES}, not of type {type(source).__name__}.{hint}"
        )
    try:
        return ImageCopy(source)
    except Exception as error:  # Pillow's readers raise many kinds.
        raise InvalidRequestError(
            f"{name} is a PIL image whose file is damaged, or was closed before it was read "
            f"({error!r}). Give its Path, or call its `load()` while the file is open."
        ) from None
