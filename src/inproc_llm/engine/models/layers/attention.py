"""Grouped-query attention over the paged KV cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from ...ops import Ops
from ...ops.types import AttentionParams, ForwardBatch, LinearWeight
from ..base import CacheSpec
from ..config import ModelConfig
from ..weights import Parameter, Weights, write_bias, write_weights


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
        parts = {
            f"{name}.q_proj": model_config.query_heads * size,
            f"{name}.k_proj": model_config.kv_heads * size,
            f"{name}.v_proj": model_config.kv_heads * size,
        }
        self.qkv = weights.matrix(ops, parts, in_features or hidden, model_config.qkv_bias)
        self.gate = (
            self._new_gate(weights, f"{name}.q_proj") if model_config.attention_gate else None
        )
        self.output = weights.matrix(
            ops,
            {f"{name}.o_proj": hidden},
            model_config.query_heads * size,
            model_config.output_bias,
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

    def _new_gate(self, weights: Weights, name: str) -> LinearWeight:
        """In a checkpoint, each head's gate follows its query in the query projection."""
        qkv, heads = self.qkv, self.heads
        width, has_bias = heads.query_heads * heads.head_dim, qkv.bias is not None
        gate = weights.new_matrix(self.ops, width, qkv.in_features, has_bias)

        def split(write: Callable[[LinearWeight, int, Tensor], None], values: Tensor) -> None:
            halves = values.unflatten(0, (heads.query_heads, 2, heads.head_dim)).unbind(1)
            for matrix, half in zip((qkv, gate), halves, strict=True):
                write(matrix, 0, half.flatten(0, 1))

        write = partial(split, partial(write_weights, self.ops))
        weights.parameters[f"{name}.weight"] = Parameter((2 * width, qkv.in_features), write)
        if has_bias:
            weights.parameters[f"{name}.bias"] = Parameter((2 * width,), partial(split, write_bias))
        return gate

    def store(self, x: Tensor, angles: Tensor, cache: Tensor, slot_mapping: Tensor) -> Tensor:
        """Cache the rows' keys and values, and return their queries."""
        qkv = self.ops.linear(x, self.qkv)
        return self.ops.rotate_and_cache(qkv, angles, self.norms, self.heads, cache, slot_mapping)

    def __call__(
        self, x: Tensor, angles: Tensor, caches: Iterator[Tensor], batch: ForwardBatch
    ) -> Tensor:
        ops, cache, batch = self.ops, next(caches), batch.for_window(self.heads.window)
        queries = self.store(x, angles, cache, batch.slot_mapping)
        mixed = ops.attention(queries, self.heads, cache, batch)
        if self.gate is not None:
            mixed = ops.sigmoid_gate(mixed, ops.linear(x, self.gate))
        return ops.linear(mixed, self.output)
