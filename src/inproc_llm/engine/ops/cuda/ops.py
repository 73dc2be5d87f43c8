"""The operations as Triton kernels, each trusted only once it has matched the reference."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from ..formats import QuantFormat
from ..replay import Replayer
from ..types import (
    AttentionParams,
    DeltaParams,
    Experts,
    ForwardBatch,
    LinearWeight,
    LoraSlots,
    Norm,
)
from .checked import CheckedOps
from .graphs import GraphReplayer
from .kernels.skinny_matmul import MOST_ROWS
from .stream import CudaCapturer


class CudaOps(CheckedOps):
    name = "cuda"
    _has_graphs = False

    def new_replayer(self) -> Replayer:
        self._has_graphs = True
        return GraphReplayer(CudaCapturer(self.device))

    def new_matrix(self, outputs: int, inputs: int, bias: bool) -> LinearWeight:
        matrix = super().new_matrix(outputs, inputs, bias)
        return dataclasses.replace(matrix, arrivals=self._arrivals)

    def new_quantized_matrix(
        self, outputs: int, inputs: int, bias: bool, format: QuantFormat
    ) -> LinearWeight:
        matrix = super().new_quantized_matrix(outputs, inputs, bias, format)
        return dataclasses.replace(matrix, arrivals=self._arrivals)

    def embed(self, table: LinearWeight, token_ids: Tensor) -> Tensor:
        if table.format is None:
            return super().embed(table, token_ids)
        out = token_ids.new_empty(len(token_ids), table.in_features, dtype=self.dtype)
        self._run("read_rows", out, table, token_ids)
        return out

    def place_rows(self, x: Tensor, vectors: Tensor, chosen: Tensor, add: bool) -> Tensor:
        return self._run("place_rows", x, vectors, chosen, add)[0]

    def gather_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return self._run("gather_columns", x, columns)[0]

    def lora_add(
        self, y: Tensor, x: Tensor, slots: LoraSlots, first_part: int, widths: Sequence[int]
    ) -> None:
        self._run("lora_add", y, x, slots, first_part, widths)

    def linear(self, x: Tensor, matrix: LinearWeight) -> Tensor:
        # Outside a graph, the host's cost of launching our product is more than it saves.
        if matrix.format is None and not (self._has_graphs and len(x) <= MOST_ROWS):
            return super().linear(x, matrix)
        return self._run("linear", x, matrix)[0]

    def gated_linear(self, x: Tensor, matrix: LinearWeight) -> Tensor:
        return self._run("gated_linear", x, matrix)[0]

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        normed, total = self._run("add_rms_norm", x, residual, norm)
        return normed, total

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        return self._run("silu_and_mul", gate_up)[0]

    def sigmoid_gate(self, x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
        return self._run("sigmoid_gate", x, gate, addend)[0]

    def gated_rms_norm(self, x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        return self._run("gated_rms_norm", x, gate, norm)[0]

    def fused_moe(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        return self._run("fused_moe", x, router_logits, experts)[0]

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        state: Tensor,
        batch: ForwardBatch,
        log: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> Tensor:
        return self._run("causal_conv", x, weight, state, batch, log, counts)[0]

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        heads: DeltaParams,
        state: Tensor,
        batch: ForwardBatch,
        log: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> Tensor:
        return self._run("delta_rule", qkv, gates, heads, state, batch, log, counts)[0]

    def count_drafts(self, spans: Tensor, batch: ForwardBatch) -> Tensor:
        return self._run("count_drafts", spans, batch)[0]

    def log_drafts(
        self,
        x: Tensor,
        qkv: Tensor,
        gates: Tensor,
        log: Tensor,
        batch: ForwardBatch,
        counts: Tensor,
    ) -> None:
        self._run("log_drafts", x, qkv, gates, log, batch, counts)

    def mrope_cos_sin(
        self, positions: Tensor, offsets: Tensor, axes: Tensor, frequencies: Tensor, scale: float
    ) -> Tensor:
        return self._run("mrope_cos_sin", positions, offsets, axes, frequencies, scale)[0]

    def rotate_and_cache(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        norms: tuple[Norm, Norm] | None,
        heads: AttentionParams,
        cache: Tensor,
        slot_mapping: Tensor,
    ) -> Tensor:
        return self._run("rotate_and_cache", qkv, angles, norms, heads, cache, slot_mapping)[0]

    def attention(
        self, queries: Tensor, heads: AttentionParams, cache: Tensor, batch: ForwardBatch
    ) -> Tensor:
        return self._run("attention", queries, heads, cache, batch)[0]

    def copy_entries(self, moves: Tensor, source: Tensor, target: Tensor) -> None:
        self._run("copy_entries", moves, source, target)

    def map_slots(self, batch: ForwardBatch, offset: int) -> Tensor:
        return self._run("map_slots", batch, offset)[0]

    def scatter(self, updates: Tensor, table: Tensor) -> None:
        self._run("scatter", updates, table)

    def fill_rows(self, updates: Tensor, table: Tensor) -> None:
        self._run("fill_rows", updates, table)

    def prepare_inputs(
        self,
        prompt_ids: Tensor,
        schedule: Tensor,
        table: Tensor,
        logits_indices: Tensor,
        settings: Tensor,
        vocab_size: int,
    ) -> tuple[Tensor, ...]:
        outputs = (logits_indices, settings)
        return self._run("prepare_inputs", prompt_ids, schedule, table, *outputs, vocab_size)

    def verify(
        self,
        sampled: Tensor,
        schedule: Tensor,
        table: Tensor,
        token_state: Tensor | None,
        out: Tensor,
    ) -> None:
        self._run("verify", sampled, schedule, table, token_state, out)

    def append_drafts(
        self,
        tokens: Tensor,
        logprobs: Tensor,
        settings: Tensor,
        table: Tensor,
        draft_tokens: Tensor,
        draft_logprobs: Tensor,
        vocab_size: int,
    ) -> None:
        outputs = (table, draft_tokens, draft_logprobs)
        self._run("append_drafts", tokens, logprobs, settings, *outputs, vocab_size)

    def edit_logits(
        self,
        logits: Tensor,
        settings: Tensor,
        table: Tensor,
        token_state: Tensor | None,
        masks: Tensor,
        mask_rows: Tensor,
    ) -> Tensor:
        return self._run("edit_logits", logits, settings, table, token_state, masks, mask_rows)[0]

    def sample(self, logits: Tensor, settings: Tensor, floors: Tensor | None = None) -> Tensor:
        return self._run("sample", logits, settings, floors)[0]

    def logprobs(
        self,
        logits: Tensor,
        tokens: Tensor,
        settings: Tensor,
        ids: Tensor,
        values: Tensor,
        scores: Tensor | None = None,
        floors: Tensor | None = None,
    ) -> None:
        self._run("logprobs", logits, tokens, settings, ids, values, scores, floors)

    def spread_logits(self, logits: Tensor, bias: Tensor | None, columns: Tensor | None) -> Tensor:
        return self._run("spread_logits", logits, bias, columns)[0]

    def prepare_context(
        self, prompt_ids: Tensor, verified: Tensor, schedule: Tensor, table: Tensor, ends: Tensor
    ) -> tuple[Tensor, ...]:
        return self._run("prepare_context", prompt_ids, verified, schedule, table, ends)

    def prepare_pass(
        self,
        like: Tensor,
        slots: Tensor,
        table: Tensor,
        ends: Tensor,
        block_size: int,
        mask_token: int,
        lag: int,
    ) -> tuple[Tensor, ...]:
        return self._run("prepare_pass", like, slots, table, ends, block_size, mask_token, lag)

    def prepare_picks(
        self, like: Tensor, slots: Tensor, table: Tensor, places: int, block_size: int
    ) -> tuple[Tensor, ...]:
        return self._run("prepare_picks", like, slots, table, places, block_size)
