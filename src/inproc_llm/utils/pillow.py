"""Copies of users' Pillow images. Pillow is an extra, so nothing here imports it."""

from __future__ import annotations

from typing import Any


class ImageCopy:
    """A Pillow image as it was when it was given, whatever is then drawn on it or closed.

    `content` is a file's bytes, or a private Pillow image until its reader has made a file of it.
    """

    def __init__(self, image: Any) -> None:
        self._size = image.size
        self.content: Any = _file_bytes(image) if _is_undecoded(image) else image.copy()

    def __repr__(self) -> str:
        return "<image of {} by {} pixels>".format(*self._size)


def is_pillow_image(value: Any) -> bool:
    return hasattr(type(value), "getbands")


def _is_undecoded(image: Any) -> bool:
    """Whether its open file says all about it. A copy would decode that, on the event loop."""
    # Pillow lets go of the file when it has decoded it, and `draft` sets `decoderconfig`.
    if getattr(image, "fp", None) is None or image.decoderconfig or image.tell():
        return False
    # An MPO is a camera's JPEG, with a preview or a depth map as further frames.
    is_still = image.format == "MPO" or not getattr(image, "is_animated", False)
    return is_still and image.format in ("JPEG", "MPO", "PNG", "WEBP")


def _file_bytes(image: Any) -> bytes:
    place = image.fp.tell()
    image.fp.seek(0)
    data: bytes = image.fp.read()
    image.fp.seek(place)
    return data
