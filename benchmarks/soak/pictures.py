"""Chats with images, from a few pictures and beginnings, so that they share vectors and pages."""

from __future__ import annotations

import random
from typing import Any

# Two have one size, and so the same placeholders.
_SIZES = ((96, 64), (96, 64), (64, 160), (40, 40), (200, 70))
_BEGINNINGS = ("", "", "Look at the pictures that follow, and be brief.")
_DAMAGED = b"\x89PNG\r\n\x1a\n but no more"


def with_pictures(rng: random.Random, text: str) -> list[dict[str, Any]]:
    """One or two pictures before `text`. One in four is new, and has to be encoded."""
    seeds = [
        rng.getrandbits(32) if rng.random() < 0.25 else rng.randrange(len(_SIZES))
        for _ in range(rng.choice([1, 1, 2]))
    ]
    return _chat(rng.choice(_BEGINNINGS), list(map(_picture, seeds)), text)


def with_a_damaged_picture(text: str) -> list[dict[str, Any]]:
    return _chat("", [_picture(0), _DAMAGED], text)


def _chat(beginning: str, images: list[Any], text: str) -> list[dict[str, Any]]:
    shown = [{"type": "image", "image": image} for image in images]
    content = [{"type": "text", "text": beginning}, *shown, {"type": "text", "text": text}]
    return [{"role": "user", "content": content}]


def _picture(seed: int) -> Any:
    from PIL import Image

    blots = Image.frombytes("RGB", (7, 5), random.Random(seed).randbytes(7 * 5 * 3))
    return blots.resize(_SIZES[seed % len(_SIZES)])
