"""Calls of the operations that images add to a step, at real models' shapes, with random values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inproc_llm.engine.ops.cuda.image_trials import with_runs
from inproc_llm.engine.ops.cuda.step_trials import random_batch
from inproc_llm.engine.ops.reference.ops import Ops
from inproc_llm.engine.ops.types import AttentionParams


@dataclass(frozen=True)
class ImageShape:
    hidden: int
    run: int = 256
    """The rows of an image."""
    two_way: tuple[AttentionParams, ...] = ()
    """The kinds of layers with two-way attention."""
    pairs: int = 0
    """The rotary frequencies, if positions have three parts."""
    has_levels: bool = False
    """Whether more vectors are added after the first layers."""


def _layers(
    query_heads: int, kv_heads: int, size: int, *windows: int
) -> tuple[AttentionParams, ...]:
    return tuple(AttentionParams(query_heads, kv_heads, size, size**-0.5, w) for w in windows)


IMAGE_SHAPES = {
    "Gemma 3 4B": ImageShape(2560, two_way=_layers(8, 4, 256, 1024, 0)),
    "Gemma 3 27B": ImageShape(5376, two_way=_layers(32, 16, 128, 1024, 0)),
    "Gemma 4 31B": ImageShape(5376, 1120, _layers(32, 16, 256, 1024)),
    "Qwen3-VL-8B": ImageShape(4096, pairs=64, has_levels=True),
    "Qwen3.5-9B": ImageShape(4096, pairs=32),
}
TINY_IMAGE_SHAPE = ImageShape(32, 5, _layers(2, 1, 16, 9), 4, True)


def image_calls(
    shape: ImageShape, rows: int, dtype: torch.dtype, device: torch.device, context: int = 2000
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """One row decodes, and the rest are a prompt of nothing but images."""

    def normal(*size: int) -> Tensor:
        return torch.randn(size, dtype=dtype, device=device)

    def words(most: int, *size: int) -> Tensor:
        return torch.randint(most, size, dtype=torch.int32, device=device)

    spans = [(context, 1)] + [(context // 4, rows - 1)] * (rows > 1)
    batch = with_runs(random_batch(spans, rows, device), spans, shape.run)
    for add in (False, True) if shape.has_levels else (False,):
        x, vectors = normal(rows, shape.hidden), normal(rows, shape.hidden)
        yield "place_rows", (x, vectors, words(4, rows), add)
    if shape.pairs:
        frequencies = 5e6 ** -torch.linspace(0, 1, shape.pairs, device=device)
        parts = batch.positions, -words(context // 4, rows, 3), words(3, shape.pairs)
        yield "mrope_cos_sin", (*parts, frequencies, 1.0)
    for heads in shape.two_way:
        cache = normal(len(batch.kv_indices) + 1, *Ops(device, dtype).page_shape(heads))
        yield "attention", (normal(rows, heads.query_heads * heads.head_dim), heads, cache, batch)
