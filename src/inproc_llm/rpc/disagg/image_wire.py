"""How one worker describes an image, and its tower, to another that has no pixels."""

from __future__ import annotations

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
        "model type": runtime.info.config.model_type,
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
    """The image that a peer has described. Its place is still to be checked against the prompt."""

    def is_pair(value: Any) -> bool:
        return (
            type(value) is list and [type(n) is int and 0 <= n < 2**32 for n in value] == [True] * 2
        )

    match described:
        case [str(digest), list(spans), grid] if all(map(is_pair, spans)) and (
            grid is None or is_pair(grid)
        ):
            try:
                known = bytes.fromhex(digest)
            except ValueError:
                known = b""
            image = PromptImage(known, tuple(range(*span) for span in spans), grid and tuple(grid))
            if known and (grid is None or grid[0] * grid[1] == image.num_rows):
                return image
    raise wire.broken(f"{reprlib.repr(described)} describes no image")
