"""Calls of the dense products at a model's shapes, with random values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from inproc_llm.engine.ops.types import LinearWeight


def dense_calls(
    hidden: int,
    heads: tuple[int, int, int] | None,
    mlp: int,
    vocab: int,
    rows: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """QKV and the output, the MLP and the LM head, as far as the model has their sizes."""
    arrivals = torch.zeros(1024, dtype=torch.int32, device=device)

    def call(outputs: int, inputs: int, bias: bool = False) -> tuple[Any, ...]:
        x, weights = (torch.randn(n, inputs, dtype=dtype, device=device) for n in (rows, outputs))
        vector = torch.randn(outputs, dtype=dtype, device=device) if bias else None
        weights.div_(math.sqrt(inputs))
        return x, LinearWeight(weights, vector, outputs, inputs, arrivals=arrivals)

    if heads:
        query_heads, kv_heads, size = heads
        yield "linear", call((query_heads + 2 * kv_heads) * size, hidden, bias=not mlp)
        yield "linear", call(hidden, query_heads * size, bias=not mlp)
    if mlp:
        yield "gated_linear", call(2 * mlp, hidden)
        yield "linear", call(hidden, mlp)
    if vocab and rows <= 256:
        yield "linear", call(vocab, hidden)
