"""Calls of each kernel at the shapes of real models, with random values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inproc_llm.engine.models.parameters import write_weights
from inproc_llm.engine.ops.cuda.step_trials import random_batch, sample_settings
from inproc_llm.engine.ops.formats import INT8, MXFP4, QuantFormat
from inproc_llm.engine.ops.reference.ops import Ops
from inproc_llm.engine.ops.types import (
    AttentionParams,
    DeltaParams,
    Experts,
    LinearWeight,
    Norm,
)

from .dense_shapes import dense_calls
from .draft_shapes import draft_calls
from .step_shapes import step_calls


@dataclass(frozen=True)
class Shape:
    """The operations that a model adds to the ones before it."""

    hidden: int
    heads: tuple[int, int, int] | None = None
    """Query heads, KV heads and their width."""
    rotated: int = 0
    window: int = 0
    """With a window come sinks and a soft cap."""
    mlp: int = 0
    vocab: int = 0
    experts: tuple[int, int, int] | None = None
    """How many there are, how many a row uses, and their width."""
    formats: tuple[QuantFormat | None, ...] = ()
    delta: tuple[int, int, int] | None = None
    """Key heads, value heads and their width."""
    max_seqs: int = 256
    causal: bool = True


SHAPES = {
    "Qwen3-4B": Shape(2560, (32, 8, 128), 128, mlp=9728, vocab=151_936),
    "Qwen3-30B-A3B": Shape(2048, (32, 4, 128), 128, experts=(128, 8, 768), formats=(None, INT8)),
    "gpt-oss-20b": Shape(2880, (64, 8, 64), 64, 128, experts=(32, 4, 2880), formats=(MXFP4,)),
    "Qwen3.5-9B": Shape(4096, (16, 4, 256), 64, delta=(16, 32, 128)),
    "DFlash for Qwen3-4B": Shape(2560, (32, 8, 128), 128, causal=False),
    "DFlash with a window": Shape(2880, (64, 8, 64), 64, 128, causal=False),
}
TINY_SHAPE = Shape(32, (2, 1, 16), 8, 9, 32, 100, (2, 2, 32), (INT8, MXFP4), (1, 1, 16), 3)


def calls(
    shape: Shape, rows: int, dtype: torch.dtype, device: torch.device, context: int = 2000
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Names of operations with arguments. Up to 256 rows decode, and the rest are a prompt."""
    arrivals = torch.zeros(1024, dtype=torch.int32, device=device)

    def normal(*size: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(size, dtype=dtype, device=device)

    def matrix(
        outputs: int, inputs: int, format: QuantFormat | None, bias: bool = False
    ) -> LinearWeight:
        vector = normal(outputs) if bias else None
        weights = normal(outputs, inputs).div_(math.sqrt(inputs))
        if format is None:
            return LinearWeight(weights, vector, outputs, inputs, arrivals=arrivals)
        ops = Ops(device, dtype)
        made = ops.new_quantized_matrix(outputs, inputs, False, format)
        if device.type != "meta":
            write_weights(ops, made, 0, weights)
        return LinearWeight(made.data, vector, outputs, inputs, format, made.scales, arrivals)

    decoding = rows if rows <= 256 else 64
    spans = [(context - 7 * index % context, 1) for index in range(decoding)]
    spans += [(context // 4, rows - decoding)] * (rows > decoding)
    batch, hidden = random_batch(spans, rows, device), shape.hidden
    if shape.heads:
        query_heads, kv_heads, size = shape.heads
        scoring = (shape.window, 30.0, normal(query_heads)) if shape.window else ()
        heads = AttentionParams(*shape.heads, size**-0.5, *scoring, causal=shape.causal)
        cache = normal(len(batch.kv_indices) + 1, *Ops(device, dtype).page_shape(heads))
        qkv = normal(rows, (query_heads + 2 * kv_heads) * size)
        angles = normal(rows, shape.rotated, dtype=torch.float32)
        norms = None if shape.window else (Norm(normal(size), 1e-6), Norm(normal(size), 1e-6))
        yield "rotate_and_cache", (qkv, angles, norms, heads, cache, batch.slot_mapping)
        yield "attention", (normal(rows, query_heads * size), heads, cache, batch)
        if shape.window and shape.causal:
            yield "map_slots", (batch, 0)
    if shape.mlp:
        norm = Norm(normal(hidden), 1e-6)
        yield "add_rms_norm", (normal(rows, hidden), normal(rows, hidden), norm)
        yield "silu_and_mul", (normal(rows, 2 * shape.mlp),)
        yield "linear", (normal(rows, hidden), matrix(2 * shape.mlp, hidden, INT8))
        yield "linear", (normal(rows, shape.mlp), matrix(hidden, shape.mlp, INT8))
    if shape.vocab:
        filters = [(0.6, 0.95, 0, 20), (0, 1, 0, 0), (1, 0.9, 0, 0), (1, 1, 0.05, 0)] * decoding
        settings = sample_settings(filters[:decoding], device)
        yield "sample", (3 * normal(decoding, shape.vocab), settings, normal(decoding).float())
        if rows <= 256:
            yield from step_calls(shape.vocab, rows, shape.max_seqs, dtype, device)
    for format in shape.formats if shape.experts else ():
        count, top_k, width = shape.experts
        clamped = format == MXFP4
        gate_up = matrix(count * 2 * width, hidden, format, clamped)
        down = matrix(count * hidden, width, format, clamped)
        experts = Experts(count, top_k, True, gate_up, down, *((7.0, 1.702) if clamped else ()))
        yield "fused_moe", (normal(rows, hidden), normal(rows, count), experts)
    if shape.delta:
        key_heads, count, size = shape.delta
        channels, slots = (2 * key_heads + count) * size, len(spans) + 1
        qkv, values = normal(rows, channels), normal(rows, count * size)
        rates, bias = (normal(count, dtype=torch.float32) for _ in range(2))
        delta = DeltaParams(key_heads, count, size, size, rates - 2, bias)
        state = normal(slots, count, size, size, dtype=torch.float32)
        yield "causal_conv", (qkv, normal(4, channels), normal(slots, 3, channels), batch)
        yield "delta_rule", (qkv, normal(rows, 2 * count), delta, state, batch)
        yield from draft_calls(qkv, delta)
        moves = torch.tensor([1, 0, 0, 0, 1, 2], dtype=torch.int32, device=device)
        for saved in (state, normal(slots, 3, channels)):
            yield "copy_entries", (moves, saved, saved.new_zeros(3, *saved.shape[1:]))
        yield "gated_rms_norm", (values, normal(*values.shape), Norm(normal(size), 1e-6))
        yield "sigmoid_gate", (values, normal(*values.shape), None)
    yield from dense_calls(hidden, shape.heads, shape.mlp, shape.vocab, rows, dtype, device)
