"""The operations as Triton kernels, each trusted only once it has matched the reference."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ...memory import is_out_of_memory
from ..formats import QuantFormat
from ..reference.ops import Ops
from ..replay import Replayer
from ..types import (
    AttentionParams,
    DeltaParams,
    Experts,
    ForwardBatch,
    LinearWeight,
    Norm,
)
from . import kernels
from .graphs import GraphReplayer
from .kernels.skinny_matmul import MOST_ROWS
from .self_test import disagreement, trials
from .stream import CudaCapturer

logger = logging.getLogger(__name__)

_MOST_SPLIT_TILES = 1024


class CudaOps(Ops):
    """A kernel is tried in all its tilings on the first call of each shape, which comes at load."""

    name = "cuda"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.fallbacks: dict[str, str] = {}
        """The operations that run in plain torch after all, and why."""
        self._trusted: dict[Hashable, bool] = {}
        self._has_graphs = False
        self._reference = Ops(device, dtype)
        self._arrivals = torch.zeros(_MOST_SPLIT_TILES, dtype=torch.int32, device=device)

    def probe(self) -> None:
        """Raise if Triton cannot run here at all: with no C compiler, say."""
        with self._on_device():
            kernels.silu_and_mul(torch.zeros(1, 2, dtype=self.dtype, device=self.device))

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

    def _run(self, name: str, *arguments: Any) -> tuple[Tensor, ...]:
        # Caches and states, which are written in place, are contiguous already.
        arguments = tuple(x.contiguous() if isinstance(x, Tensor) else x for x in arguments)
        kernel, reference = getattr(kernels, name), getattr(self._reference, name)
        # The logprobs kernel reads its number of alternatives as it runs.
        compiled_for = arguments[:3] + arguments[5:] if name == "logprobs" else arguments
        key = (name, *map(_signature, compiled_for))
        with self._on_device():
            if key not in self._trusted:
                self._trusted[key] = self._try(name, kernel, reference, arguments)
            result = (kernel if self._trusted[key] else reference)(*arguments)
        return () if result is None else result if isinstance(result, tuple) else (result,)

    def _on_device(self) -> torch.cuda.device:
        """Triton launches on the current device, wherever the tensors are."""
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def _try(
        self, name: str, kernel: Callable[..., Any], reference: Callable[..., Any], arguments: Any
    ) -> bool:
        try:
            faults = (disagreement(kernel, reference, trial) for trial in trials(name, arguments))
            fault = next(filter(None, faults), None)
        except Exception as error:  # Triton raises many kinds.
            if is_out_of_memory(error):
                raise
            fault = f"it raised {error!r}"
        if fault is not None:
            self._arrivals.zero_()  # A faulty kernel may have left a count behind.
        if fault is not None and name not in self.fallbacks:
            self.fallbacks[name], self.name = fault, Ops.name
            logger.warning(
                "The Triton kernel for %s failed its check, so plain torch does that part, more "
                "slowly: %s. Another version of torch and Triton may mend it.",
                name,
                fault,
            )
        return fault is None


def _signature(argument: Any, is_weight: bool = False) -> Hashable:
    """All that a kernel is compiled for: not its rows, or any tensor's contents."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape if is_weight else argument.shape[1:]
    if isinstance(argument, ForwardBatch):
        return None
    if dataclasses.is_dataclass(argument):
        argument = tuple(vars(argument).values())
    if isinstance(argument, tuple | list):
        return tuple(_signature(part, is_weight=True) for part in argument)
    return argument  # type: ignore[no-any-return]
