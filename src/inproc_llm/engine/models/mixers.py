"""The parts of a layer that mix positions: attention, and Gated DeltaNet."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..ops import Ops
from ..ops.values import Batch, DeltaHeads, Heads, Matrix
from .architecture import Architecture, DeltaShape
from .model import CachePart
from .weights import Parameter, Weights, write_bias, write_weights


class Attention:
    def __init__(self, arch: Architecture, ops: Ops, weights: Weights, name: str, window: int):
        self.ops = ops
        size, hidden = arch.head_dim, arch.hidden_size
        sinks = weights.vector(ops, f"{name}.sinks", arch.query_heads) if arch.sinks else None
        self.heads = Heads(arch.query_heads, arch.kv_heads, size, size**-0.5, window, sinks=sinks)
        parts = {
            f"{name}.q_proj": arch.query_heads * size,
            f"{name}.k_proj": arch.kv_heads * size,
            f"{name}.v_proj": arch.kv_heads * size,
        }
        self.qkv = weights.matrix(ops, parts, hidden, arch.qkv_bias)
        self.gate = self._new_gate(weights, f"{name}.q_proj") if arch.attention_gate else None
        self.output = weights.matrix(
            ops, {f"{name}.o_proj": hidden}, arch.query_heads * size, arch.output_bias
        )
        self.norms = None
        if arch.qk_norm:
            self.norms = (
                weights.norm(ops, f"{name}.q_norm", size, arch.norm_eps, arch.norm_offset),
                weights.norm(ops, f"{name}.k_norm", size, arch.norm_eps, arch.norm_offset),
            )
        self.cache_parts = [CachePart(ops.page_shape(self.heads), ops.dtype, ops.device)]

    def _new_gate(self, weights: Weights, name: str) -> Matrix:
        """In a checkpoint, each head's gate follows its query in the query projection."""
        qkv, heads = self.qkv, self.heads
        width, has_bias = heads.query_heads * heads.head_dim, qkv.bias is not None
        gate = weights.new_matrix(self.ops, width, qkv.inputs, has_bias)

        def split(write: Callable[[Matrix, int, Tensor], None], values: Tensor) -> None:
            halves = values.unflatten(0, (heads.query_heads, 2, heads.head_dim)).unbind(1)
            for matrix, half in zip((qkv, gate), halves, strict=True):
                write(matrix, 0, half.flatten(0, 1))

        write = partial(split, partial(write_weights, self.ops))
        weights.parameters[f"{name}.weight"] = Parameter((2 * width, qkv.inputs), write)
        if has_bias:
            weights.parameters[f"{name}.bias"] = Parameter((2 * width,), partial(split, write_bias))
        return gate

    def __call__(self, x: Tensor, angles: Tensor, caches: Iterator[Tensor], batch: Batch) -> Tensor:
        ops, cache = self.ops, next(caches)
        qkv = ops.linear(x, self.qkv)
        queries = ops.rotate_and_cache(qkv, angles, self.norms, self.heads, cache, batch.slots)
        mixed = ops.attention(queries, self.heads, cache, batch)
        if self.gate is not None:
            mixed = ops.sigmoid_gate(mixed, ops.linear(x, self.gate))
        return ops.linear(mixed, self.output)


class DeltaNet:
    """Linear attention: a sequence's whole past is a matrix of fixed size for each head."""

    def __init__(
        self, arch: Architecture, ops: Ops, weights: Weights, name: str, shape: DeltaShape
    ):
        self.ops = ops
        hidden, count = arch.hidden_size, shape.value_heads
        values = count * shape.value_dim
        channels = 2 * shape.key_heads * shape.key_dim + values
        self.qkv = weights.matrix(ops, {f"{name}.in_proj_qkv": channels}, hidden)
        self.output_gate = weights.matrix(ops, {f"{name}.in_proj_z": values}, hidden)
        # Small, and its errors would compound along the sequence, so it is never quantised.
        parts = {f"{name}.in_proj_b": count, f"{name}.in_proj_a": count}
        self.gates = weights.matrix(ops, parts, hidden, format="dense")
        self.conv = conv = ops.new_vector(shape.conv_taps * channels).reshape(-1, channels).clone()
        weights.tensors.append(conv)
        weights.parameters[f"{name}.conv1d.weight"] = Parameter(
            (channels, 1, shape.conv_taps), lambda stored: conv.copy_(stored[:, 0].T)
        )
        self.heads = DeltaHeads(
            shape.key_heads,
            count,
            shape.key_dim,
            shape.value_dim,
            log_rates=weights.vector(ops, f"{name}.A_log", count, torch.float32),
            step_bias=weights.vector(ops, f"{name}.dt_bias", count, torch.float32),
        )
        self.norm = weights.norm(ops, f"{name}.norm", shape.value_dim, arch.norm_eps)
        self.output = weights.matrix(ops, {f"{name}.out_proj": hidden}, values)
        self.cache_parts = [
            CachePart((shape.conv_taps - 1, channels), ops.activation_dtype, ops.device, "slot"),
            CachePart((count, shape.key_dim, shape.value_dim), torch.float32, ops.device, "slot"),
        ]

    def __call__(self, x: Tensor, angles: Tensor, caches: Iterator[Tensor], batch: Batch) -> Tensor:
        ops, history, memory = self.ops, next(caches), next(caches)
        qkv = ops.causal_conv(ops.linear(x, self.qkv), self.conv, history, batch)
        mixed = ops.delta_rule(qkv, ops.linear(x, self.gates), self.heads, memory, batch)
        gated = ops.gated_rms_norm(mixed, ops.linear(x, self.output_gate), self.norm)
        return ops.linear(gated, self.output)
