"""`Ops` on the C kernels. Shapes and dtypes are checked here, before a pointer crosses."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...limits import PAGE_SIZE
from ..formats import QuantFormat, Scales
from ..replay import Replayer
from ..types import (
    AttentionParams,
    Experts,
    ForwardBatch,
    LinearWeight,
    Norm,
)
from .buffers import WeightArena
from .checks import checked, indices, optional
from .head_ops import CpuHeadOps
from .lora_ops import CpuLoraOps
from .matrices import PANEL, Matrices
from .program import Argument, CpuRuntime, ProgramReplayer
from .quantized import FORMATS, SIDE
from .recurrent_ops import CpuRecurrentOps
from .step_ops import CpuStepOps, vector_fields

assert PAGE_SIZE == SIDE


class CpuOps(CpuStepOps, CpuHeadOps, CpuLoraOps, CpuRecurrentOps):
    """Weights and the cache have the model's dtype. Activations are always float32."""

    name = "cpu"

    def __init__(
        self, dtype: torch.dtype, instruction_set: str | None = None, threads: int | None = None
    ) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self.runtime = CpuRuntime(instruction_set, threads)
        self._format = FORMATS[dtype]
        self._matrices = Matrices(self.runtime, dtype)

    def use_arena(self, arena: WeightArena) -> None:
        """Make the next matrices in `arena`."""
        self._matrices.arena = arena

    def new_replayer(self) -> Replayer:
        return ProgramReplayer(self.runtime)

    def new_matrix(self, outputs: int, inputs: int, bias: bool) -> LinearWeight:
        return self._matrices.new(outputs, inputs, bias, None)

    def new_quantized_matrix(
        self, outputs: int, inputs: int, bias: bool, format: QuantFormat
    ) -> LinearWeight:
        return self._matrices.new(outputs, inputs, bias, format)

    def write_matrix(self, matrix: LinearWeight, first_output: int, values: Tensor) -> None:
        self._matrices.write(matrix, first_output, values)

    def write_scales(self, matrix: LinearWeight, first_output: int, scales: Scales) -> None:
        self._matrices.write_scales(matrix, first_output, scales)

    def page_shape(self, heads: AttentionParams) -> tuple[int, ...]:
        return (heads.kv_heads, 2, -(-heads.head_dim // PANEL) * 2, SIDE * SIDE)

    def embed(self, table: LinearWeight, token_ids: Tensor) -> Tensor:
        rows = len(token_ids)
        out = self.runtime.empty(rows, table.in_features)
        inputs = (indices(token_ids, rows), *self._matrices.arguments(table))
        self.runtime.call("embed", rows, out, *inputs)
        return out

    def place_rows(self, x: Tensor, vectors: Tensor, chosen: Tensor, add: bool) -> Tensor:
        rows, width = x.shape
        out = self.runtime.empty(rows, width)
        inputs = (checked(x, rows, width), checked(vectors, rows, width), indices(chosen, rows))
        self.runtime.call("place_rows", rows, out, *inputs, add, width)
        return out

    def linear(self, x: Tensor, matrix: LinearWeight) -> Tensor:
        rows = len(x)
        out = self.runtime.empty(rows, matrix.out_features)
        inputs = (checked(x, rows, matrix.in_features), *self._matrices.arguments(matrix))
        self.runtime.call("linear", rows, out, *inputs)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        rows, width = x.shape
        out = self.runtime.empty(rows, width)
        total = x if residual is None else self.runtime.empty(rows, width)
        inputs = (checked(x, rows, width), optional(residual, rows, width))
        self.runtime.call("add_rms_norm", rows, out, total, *inputs, *_norm(norm, width), width)
        return out, total

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        out = self.runtime.empty(rows, width)
        self.runtime.call("silu_and_mul", rows, out, checked(gate_up, rows, 2 * width), width)
        return out

    def sigmoid_gate(self, x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
        rows, width = x.shape
        gate_width = 1 if gate.shape[1] == 1 else width
        out = self.runtime.empty(rows, width)
        inputs = (checked(x, rows, width), checked(gate, rows, gate_width))
        self.runtime.call(
            "sigmoid_gate", rows, out, *inputs, optional(addend, rows, width), width, gate_width
        )
        return out

    def gated_rms_norm(self, x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        rows, size = len(x), len(norm.weight)
        heads = x.shape[1] // size
        out = self.runtime.empty(rows, heads * size)
        inputs = (checked(x, *out.shape), checked(gate, *out.shape), *_norm(norm, size))
        self.runtime.call("gated_rms_norm", rows, out, *inputs, heads, size)
        return out

    def fused_moe(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        rows, width = len(x), experts.gate_up.in_features
        out = self.runtime.empty(rows, width)
        inputs = (checked(x, rows, width), checked(router_logits, rows, experts.count))
        self.runtime.call("fused_moe", rows, out, *inputs, *self._matrices.of_experts(experts))
        return out

    def rope_cos_sin(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        rows, pairs = len(positions), len(frequencies)
        out = self.runtime.empty(rows, 2 * pairs)
        inputs = (indices(positions, rows), None, None, checked(frequencies, pairs))
        self.runtime.call("rope_cos_sin", rows, out, *inputs, scale, pairs)
        return out

    def mrope_cos_sin(
        self, positions: Tensor, offsets: Tensor, axes: Tensor, frequencies: Tensor, scale: float
    ) -> Tensor:
        rows, pairs = len(positions), len(frequencies)
        out = self.runtime.empty(rows, 2 * pairs)
        parts = (indices(positions, rows), indices(offsets, rows, 3), indices(axes, pairs))
        self.runtime.call(
            "rope_cos_sin", rows, out, *parts, checked(frequencies, pairs), scale, pairs
        )
        return out

    def rotate_and_cache(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        norms: tuple[Norm, Norm] | None,
        heads: AttentionParams,
        cache: Tensor,
        slot_mapping: Tensor,
    ) -> Tensor:
        rows, size = len(qkv), heads.head_dim
        pairs = 0 if angles is None else min(angles.shape[1], size) // 2
        queries = self.runtime.empty(rows, heads.query_heads * size)
        query_norm, key_norm = norms or (None, None)
        self.runtime.call(
            "rotate_and_cache",
            rows,
            queries,
            checked(qkv, rows, (heads.query_heads + 2 * heads.kv_heads) * size),
            optional(angles, rows, 2 * pairs),
            indices(slot_mapping, rows),
            pairs,
            *_norm(query_norm, size),
            *_norm(key_norm, size),
            *self._cache(cache, heads),
        )
        return queries

    def attention(
        self, queries: Tensor, heads: AttentionParams, cache: Tensor, batch: ForwardBatch
    ) -> Tensor:
        rows, width = len(queries), heads.query_heads * heads.head_dim
        sequences, pages = len(batch.seq_lens), len(batch.kv_indices)
        out = self.runtime.empty(rows, width)
        self.runtime.call(
            "attention",
            rows,
            out,
            checked(queries, rows, width),
            optional(heads.sinks, heads.query_heads),
            indices(batch.query_start_loc, sequences + 1),
            indices(batch.seq_lens, sequences),
            indices(batch.kv_indptr, sequences),
            indices(batch.kv_indices, pages),
            optional(batch.ahead if heads.causal else None, rows, dtype=torch.int32),
            *(sequences, pages, max(heads.window, 0), heads.causal, heads.scale, heads.soft_cap),
            *self._cache(cache, heads),
        )
        return out

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        count = len(rows)
        out = self.runtime.empty(count, x.shape[1])
        inputs = (checked(x, len(x), x.shape[1]), indices(rows, count))
        self.runtime.call("gather_rows", count, out, *inputs, *x.shape)
        return out

    def gather_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        rows, width = x.shape
        out = self.runtime.empty(rows, len(columns))
        inputs = (checked(x, rows, width), indices(columns, len(columns)))
        self.runtime.call("gather_columns", rows, out, *inputs, width, len(columns))
        return out

    def copy(self, target: Tensor, x: Tensor) -> None:
        rows, width = target.shape
        tensors = (checked(target, rows, width), checked(x, rows, width))
        self.runtime.call("gather_rows", rows, *tensors, None, rows, width)

    def copy_entries(self, moves: Tensor, source: Tensor, target: Tensor) -> None:
        shape, dtype = source.shape[1:], source.dtype
        self.runtime.call(
            "copy_entries",
            None,
            *vector_fields(moves),
            *(checked(source, len(source), *shape, dtype=dtype), len(source)),
            *(checked(target, len(target), *shape, dtype=dtype), len(target)),
            math.prod(shape) * dtype.itemsize,
        )

    def map_slots(self, batch: ForwardBatch, offset: int) -> Tensor:
        rows, sequences, pages = len(batch.positions), len(batch.seq_lens), len(batch.kv_indices)
        out = self.runtime.empty(rows, dtype=torch.int32)
        layout = (indices(batch.positions, rows), indices(batch.query_start_loc, sequences + 1))
        tables = (indices(batch.kv_indptr, sequences), indices(batch.kv_indices, pages))
        self.runtime.call("map_slots", rows, out, *layout, *tables, sequences, pages, offset)
        return out

    def _cache(self, cache: Tensor, heads: AttentionParams) -> tuple[Argument, ...]:
        if heads.query_heads % heads.kv_heads:
            raise ValueError(f"{heads.kv_heads} kv heads cannot serve {heads.query_heads} heads.")
        checked(cache, len(cache), *self.page_shape(heads), dtype=self.dtype)
        return cache, len(cache), self._format, heads.query_heads, heads.kv_heads, heads.head_dim


def _norm(norm: Norm | None, width: int) -> tuple[Argument, ...]:
    return (None, 0, 0) if norm is None else (checked(norm.weight, width), norm.offset, norm.eps)
