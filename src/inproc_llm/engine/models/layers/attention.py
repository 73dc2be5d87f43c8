"""Grouped-query attention over the paged KV cache."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ...ops import Ops
from ...ops.types import AttentionParams, ForwardBatch
from ..base import CacheSpec
from ..config import ModelConfig
from ..linear import Part
from ..weights import Weights


class Attention:
    """A self-attention layer, with its query, key and value projections merged."""

    def __init__(
        self,
        model_config: ModelConfig,
        ops: Ops,
        weights: Weights,
        name: str,
        window: int,
        in_features: int | None = None,
        causal: bool = True,
    ):
        self.ops = ops
        size, hidden = model_config.head_dim, model_config.hidden_size
        sinks = (
            weights.vector(ops, f"{name}.sinks", model_config.query_heads)
            if model_config.sinks
            else None
        )
        counts = (model_config.query_heads, model_config.kv_heads)
        self.heads = AttentionParams(*counts, size, size**-0.5, window, sinks=sinks, causal=causal)
        width, inputs = model_config.query_heads * size, in_features or hidden
        queries, gate = Part(f"{name}.q_proj", width), None
        if model_config.attention_gate:
            # In a checkpoint, each head's gate follows its query in the query projection.
            halves = torch.arange(2 * width, device="cpu").view(-1, 2, size).unbind(1)
            queries, gate = (Part(queries.name, 2 * width, rows.flatten()) for rows in halves)
        parts = [queries, *(Part(f"{name}.{own}_proj", counts[1] * size) for own in "kv")]
        self.qkv = weights.linear(ops, parts, inputs, model_config.qkv_bias)
        self.gate = weights.linear(ops, [gate], inputs, model_config.qkv_bias) if gate else None
        self.output = weights.linear(
            ops, {f"{name}.o_proj": hidden}, width, model_config.output_bias
        )
        self.norms = None
        if model_config.qk_norm:
            self.norms = (
                weights.norm(
                    ops, f"{name}.q_norm", size, model_config.norm_eps, model_config.norm_offset
                ),
                weights.norm(
                    ops, f"{name}.k_norm", size, model_config.norm_eps, model_config.norm_offset
                ),
            )
        self.cache_specs = [
            CacheSpec(ops.page_shape(self.heads), ops.dtype, ops.device, window=window)
        ]

    def store(self, x: Tensor, angles: Tensor, cache: Tensor, slot_mapping: Tensor) -> Tensor:
        """Cache the rows' keys and values, and return their queries."""
        qkv = self.qkv(x)
        return self.ops.rotate_and_cache(qkv, angles, self.norms, self.heads, cache, slot_mapping)

    def __call__(
        self, x: Tensor, angles: Tensor, caches: Iterator[Tensor], batch: ForwardBatch
    ) -> Tensor:
        ops, cache, batch = self.ops, next(caches), batch.for_window(self.heads.window)
        queries = self.store(x, angles, cache, batch.slot_mapping)
        mixed = ops.attention(queries, self.heads, cache, batch)
        if self.gate is not None:
            mixed = ops.sigmoid_gate(mixed, self.gate(x))
        return self.output(mixed)
