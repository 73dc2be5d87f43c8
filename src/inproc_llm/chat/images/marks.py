"""A message's parts as one string, so that all that reshapes a conversation works on text alone.

The marks are lone surrogates, which no text of the caller's can hold.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

_BETWEEN = "\udffd"
_IMAGE = "\udffc"
_PLACED = "\udffb"


def image_mark(number: int) -> str:
    """Stands for one of a request's images."""
    return f"{_IMAGE}{number}{_IMAGE}"


def joined(parts: Iterable[str]) -> str:
    return _BETWEEN.join(parts)


def has_marks(text: str) -> bool:
    return _BETWEEN in text or _IMAGE in text


def has_image(text: str) -> bool:
    return _IMAGE in text


def take_images(text: str, stand_in: str) -> tuple[str, list[str]]:
    """The text with `stand_in` for each image, and the images' marks."""
    pieces = text.split(_IMAGE)
    return stand_in.join(pieces[::2]), [image_mark(int(number)) for number in pieces[1::2]]


def to_parts(text: str) -> list[dict[str, Any]]:
    """The parts again. An image part holds the image's number."""
    parts: list[dict[str, Any]] = []
    for piece in text.split(_BETWEEN):
        for place, inner in enumerate(piece.split(_IMAGE)):
            if place % 2:
                parts.append({"type": "image", "image": int(inner)})
            elif inner or _IMAGE not in piece:
                parts.append({"type": "text", "text": inner})
    return parts


def as_lines(text: str) -> str:
    """Text parts joined as in a conversation without images."""
    return text.replace(_BETWEEN, "\n")


def placed_mark(number: int) -> str:
    """Stands where the template has written an image's marker."""
    return f"{_PLACED}{number}{_PLACED}"


def split_placed(text: str) -> tuple[list[str], list[int]]:
    """The text around the placed images, and their numbers."""
    pieces = re.split(f"{_PLACED}([0-9]+){_PLACED}", as_lines(text))
    return pieces[::2], list(map(int, pieces[1::2]))
