"""How one worker describes an image, and its tower, to another that has no pixels."""

from __future__ import annotations

import re
import reprlib
import sys
from typing import Any

import torch

from ...engine.types import PromptImage
from ...frontend.runtime import Runtime
from . import wire

VECTOR_DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16)}


def tower(runtime: Runtime) -> dict[str, str]:
    """The facts that two workers must share to agree on an image. The first call reads files."""
    vision = runtime.vision
    return {
        "vision model type": runtime.info.config.model_type,
        "dtype": str(runtime.dtype),
        "byte order": sys.byteorder,
        "vision tower": "missing" if vision is None else vision.identity,
    }


def vector_shape(runtime: Runtime, num_rows: int) -> tuple[int, int, int]:
    assert runtime.vision is not None
    return runtime.vision.rules.levels, num_rows, runtime.engine.hidden_size


def most_bytes(runtime: Runtime, num_rows: int) -> int:
    """The size of so many rows' vectors in the widest dtype."""
    return torch.Size(vector_shape(runtime, num_rows)).numel() * torch.float32.itemsize


def describe(image: PromptImage) -> list[Any]:
    return [image.digest.hex(), [[span.start, span.stop] for span in image.spans], image.grid]


def read(described: Any) -> PromptImage:
    """The image that a peer has described. The engine checks that it fits the prompt."""
    match described:
        case [str(digest), list(spans), grid] if (
            re.fullmatch(r"([0-9a-f]{2})+", digest)
            and all(map(_is_pair, spans))
            and (grid is None or _is_pair(grid))
        ):
            places = tuple(range(*span) for span in spans)
            return PromptImage(bytes.fromhex(digest), places, grid and tuple(grid))
    raise wire.broken(f"{reprlib.repr(described)} describes no image")


def _is_pair(value: Any) -> bool:
    match value:
        case [int(first), int(second)]:
            return 0 <= first < 2**33 and 0 <= second < 2**33
    return False
