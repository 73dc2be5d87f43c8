"""`Ops` on the C kernels. Shapes and dtypes are checked here, before a pointer crosses."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from ...limits import PAGE_SIZE
from ..reference.ops import Ops
from ..replay import Replayer
from ..types import (
    SAMPLE_ROW_WORDS,
    Batch,
    DeltaHeads,
    Experts,
    Format,
    Heads,
    LogitEdits,
    Matrix,
    Norm,
)
from .checks import checked, indices, optional
from .matrices import FORMATS, PANEL, SIDE, Matrices
from .program import Argument, Machine, ProgramReplayer

assert PAGE_SIZE == SIDE


class CpuOps(Ops):
    """Weights and the cache have the model's dtype. Activations are always float32."""

    name = "cpu"

    def __init__(
        self, dtype: torch.dtype, instruction_set: str | None = None, threads: int | None = None
    ) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self.machine = Machine(instruction_set, threads)
        self._format = FORMATS[dtype]
        self._matrices = Matrices(self.machine, dtype)

    def new_replayer(self) -> Replayer:
        return ProgramReplayer(self.machine)

    def new_matrix(self, outputs: int, inputs: int, bias: bool) -> Matrix:
        return self._matrices.new(outputs, inputs, bias, "dense")

    def new_quantized_matrix(self, outputs: int, inputs: int, bias: bool, format: Format) -> Matrix:
        return self._matrices.new(outputs, inputs, bias, format)

    def write_matrix(self, matrix: Matrix, first_output: int, values: Tensor) -> None:
        self._matrices.write(matrix, first_output, values)

    def write_scales(self, matrix: Matrix, first_output: int, scales: Tensor) -> None:
        self._matrices.write_scales(matrix, first_output, scales)

    def page_shape(self, heads: Heads) -> tuple[int, ...]:
        return (heads.kv_heads, 2, -(-heads.head_dim // PANEL) * 2, SIDE * SIDE)

    def download(self, x: Tensor, rows: int) -> list[Any]:
        # Every torch method that could do this gives up the GIL.
        checked(x, *x.shape, dtype=x.dtype)
        shape = [min(rows, len(x)), *x.shape[1:]]
        content = ctypes.string_at(x.data_ptr(), shape[0] * (x.nbytes // len(x)))
        code = {torch.int32: "i", torch.float32: "f"}[x.dtype]
        return memoryview(content).cast(code, shape).tolist()  # type: ignore[call-overload,no-any-return]

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor:
        rows = len(token_ids)
        if table.format == "mxfp4":
            raise ValueError("An embedding table cannot be MXFP4.")
        out = self.machine.empty(rows, table.inputs)
        inputs = (indices(token_ids, rows), *self._matrices.arguments(table))
        self.machine.call("embed", rows, out, *inputs)
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        rows = len(x)
        out = self.machine.empty(rows, matrix.outputs)
        inputs = (checked(x, rows, matrix.inputs), *self._matrices.arguments(matrix))
        self.machine.call("linear", rows, out, *inputs)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        rows, width = x.shape
        out = self.machine.empty(rows, width)
        total = x if residual is None else self.machine.empty(rows, width)
        inputs = (checked(x, rows, width), optional(residual, rows, width))
        self.machine.call("add_rms_norm", rows, out, total, *inputs, *_norm(norm, width), width)
        return out, total

    def gated_activation(self, gate_up: Tensor) -> Tensor:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        out = self.machine.empty(rows, width)
        self.machine.call("gated_activation", rows, out, checked(gate_up, rows, 2 * width), width)
        return out

    def sigmoid_gate(self, x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
        rows, width = x.shape
        gate_width = 1 if gate.shape[1] == 1 else width
        out = self.machine.empty(rows, width)
        inputs = (checked(x, rows, width), checked(gate, rows, gate_width))
        self.machine.call(
            "sigmoid_gate", rows, out, *inputs, optional(addend, rows, width), width, gate_width
        )
        return out

    def gated_rms_norm(self, x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        rows, size = len(x), len(norm.weight)
        heads = x.shape[1] // size
        out = self.machine.empty(rows, heads * size)
        inputs = (checked(x, *out.shape), checked(gate, *out.shape), *_norm(norm, size))
        self.machine.call("gated_rms_norm", rows, out, *inputs, heads, size)
        return out

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        rows, width = len(x), experts.gate_up.inputs
        out = self.machine.empty(rows, width)
        inputs = (checked(x, rows, width), checked(router_logits, rows, experts.count))
        self.machine.call("mix_experts", rows, out, *inputs, *self._matrices.of_experts(experts))
        return out

    def causal_conv(self, x: Tensor, weight: Tensor, state: Tensor, batch: Batch) -> Tensor:
        rows, (taps, width) = len(x), weight.shape
        out = self.machine.empty(rows, width)
        inputs = (checked(x, rows, width), checked(weight, taps, width))
        sequences = _recurrent(state, (taps - 1, width), batch)
        self.machine.call("causal_conv", rows, out, *inputs, *sequences, taps, width)
        return out

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, heads: DeltaHeads, state: Tensor, batch: Batch
    ) -> Tensor:
        rows, count = len(qkv), heads.value_heads
        if count % heads.key_heads:
            raise ValueError(f"{heads.key_heads} key heads cannot serve {count} value heads.")
        out = self.machine.empty(rows, count * heads.value_dim)
        self.machine.call(
            "delta_rule",
            rows,
            out,
            checked(qkv, rows, 2 * heads.key_heads * heads.key_dim + out.shape[1]),
            checked(gates, rows, 2 * count),
            checked(heads.log_rates, count),
            checked(heads.step_bias, count),
            *_recurrent(state, (count, heads.key_dim, heads.value_dim), batch),
            *(heads.key_heads, count, heads.key_dim, heads.value_dim),
        )
        return out

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        rows, pairs = len(positions), len(frequencies)
        out = self.machine.empty(rows, 2 * pairs)
        inputs = (indices(positions, rows), checked(frequencies, pairs))
        self.machine.call("rotary_angles", rows, out, *inputs, scale, pairs)
        return out

    def rotate_and_cache(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        norms: tuple[Norm, Norm] | None,
        heads: Heads,
        cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        rows, size = len(qkv), heads.head_dim
        pairs = 0 if angles is None else min(angles.shape[1], size) // 2
        queries = self.machine.empty(rows, heads.query_heads * size)
        query_norm, key_norm = norms or (None, None)
        self.machine.call(
            "rotate_and_cache",
            rows,
            queries,
            checked(qkv, rows, (heads.query_heads + 2 * heads.kv_heads) * size),
            optional(angles, rows, 2 * pairs),
            indices(slots, rows),
            pairs,
            *_norm(query_norm, size),
            *_norm(key_norm, size),
            *self._cache(cache, heads),
        )
        return queries

    def attention(self, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        rows, width = len(queries), heads.query_heads * heads.head_dim
        sequences, pages = len(batch.lengths), len(batch.pages)
        out = self.machine.empty(rows, width)
        self.machine.call(
            "attention",
            rows,
            out,
            checked(queries, rows, width),
            optional(heads.sinks, heads.query_heads),
            indices(batch.row_starts, sequences + 1),
            indices(batch.lengths, sequences),
            indices(batch.page_starts, sequences),
            indices(batch.pages, pages),
            *(sequences, pages, max(heads.window, 0), heads.scale, heads.soft_cap),
            *self._cache(cache, heads),
        )
        return out

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        count = len(rows)
        out = self.machine.empty(count, x.shape[1])
        inputs = (checked(x, len(x), x.shape[1]), indices(rows, count))
        self.machine.call("gather_rows", count, out, *inputs, *x.shape)
        return out

    def copy(self, target: Tensor, x: Tensor) -> None:
        rows, width = target.shape
        tensors = (checked(target, rows, width), checked(x, rows, width))
        self.machine.call("gather_rows", rows, *tensors, None, rows, width)

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        rows, width = logits.shape
        out = self.machine.empty(rows, dtype=torch.int32)
        inputs = (checked(logits, rows, width), indices(settings, rows, SAMPLE_ROW_WORDS))
        self.machine.call("sample", rows, out, *inputs, width)
        return out

    def edit_logits(self, logits: Tensor, rows: Tensor, edits: LogitEdits) -> Tensor:
        count, width, entries = len(rows), logits.shape[1], len(edits.tokens)
        out = self.machine.empty(count, width)
        self.machine.call(
            "edit_logits",
            count,
            out,
            *_chosen_rows(logits, rows),
            indices(edits.starts, count + 1),
            indices(edits.tokens, entries),
            checked(edits.penalties, entries),
            checked(edits.shifts, entries),
            optional(edits.masks, count, -(-width // 32), dtype=torch.int32),
            entries,
        )
        return out

    def logprobs(
        self, logits: Tensor, rows: Tensor, tokens: Tensor, top: int
    ) -> tuple[Tensor, Tensor]:
        count = len(rows)
        if not 0 <= top <= logits.shape[1]:
            raise ValueError(f"Cannot take the top {top} of {logits.shape[1]} logits.")
        ids = self.machine.empty(count, top + 1, dtype=torch.int32)
        values = self.machine.empty(count, top + 1)
        inputs = (*_chosen_rows(logits, rows), indices(tokens, count))
        self.machine.call("logprobs", count, ids, values, *inputs, top)
        return ids, values

    def _cache(self, cache: Tensor, heads: Heads) -> tuple[Argument, ...]:
        if heads.query_heads % heads.kv_heads:
            raise ValueError(f"{heads.kv_heads} kv heads cannot serve {heads.query_heads} heads.")
        checked(cache, len(cache), *self.page_shape(heads), dtype=self.dtype)
        return cache, len(cache), self._format, heads.query_heads, heads.kv_heads, heads.head_dim


def _recurrent(state: Tensor, shape: tuple[int, ...], batch: Batch) -> tuple[Argument, ...]:
    count = len(batch.lengths)
    by_sequence = (indices(batch.lengths, count), indices(batch.state_slots, count))
    starts = indices(batch.row_starts, count + 1)
    return checked(state, len(state), *shape), starts, *by_sequence, count, len(state)


def _norm(norm: Norm | None, width: int) -> tuple[Argument, ...]:
    return (None, 0, 0) if norm is None else (checked(norm.weight, width), norm.offset, norm.eps)


def _chosen_rows(logits: Tensor, rows: Tensor) -> tuple[Argument, ...]:
    count, width = logits.shape
    return checked(logits, count, width), indices(rows, len(rows)), count, width
