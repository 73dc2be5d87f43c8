"""Runs a plan on the model: from staged token ids to sampled ids, in one replay."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..limits import StepLimits
from ..models.base import Model
from ..models.placement import without_callers_modes
from ..ops.replay import Eager, Replayer, Stage
from ..scheduler.scheduler import ScheduledSeq
from .input_buffers import InputBuffers
from .kv_cache import KVCache


@dataclass(frozen=True)
class InFlightStep:
    """A step that may still be running. Its tensors are valid until the next launch."""

    plan: Sequence[ScheduledSeq]
    rows: int
    started: float
    can_overlap: bool
    """It checks no draft and nobody will read its tensors, so the next step need not wait."""
    hidden: Tensor
    aux_hidden_states: dict[int, Tensor]
    """The hidden states of each layer that a sequence in the plan asked for."""
    logits: Tensor | None
    read_tokens: Callable[[], list[int]]
    recorded: bool
    """It also made a recording, so its time says nothing about other steps."""


class ModelRunner:
    """Where `host_io.overlaps`, one more step may be launched before a step is collected."""

    @without_callers_modes()
    def __init__(self, model: Model, limits: StepLimits, max_pages: int, graphs: str | None):
        self.model = model
        ops = model.ops
        self.replayer: Replayer = ops.new_replayer() if graphs and model.recordable else Eager()
        self._input_buffers = input_buffers = InputBuffers(limits, ops)
        self.host_io = host_io = input_buffers.host_io
        self.cache = KVCache(
            model.cache_specs, max_pages, limits.max_num_seqs, self.replayer.clear, host_io.wait
        )
        self._hidden = hidden = torch.zeros(
            limits.max_num_batched_tokens,
            model.hidden_size,
            dtype=ops.activation_dtype,
            device=ops.device,
        )
        self._sampled = sampled = torch.zeros(
            limits.max_num_logits, dtype=torch.int32, device=ops.device
        )
        cache = self.cache.tensors

        # Closures, not methods: a cycle through `self` would keep the weights alive after close.
        def forward(
            rows: int, aux_hidden_states: dict[int, Tensor] | None = None
        ) -> tuple[Tensor, ...]:
            batch = input_buffers.batch(rows)
            if host_io.overlaps:
                _feed_back(batch.token_ids, sampled)
            ops.copy(hidden[:rows], model.forward(batch, cache, aux_hidden_states))
            return ()

        def logits_and_sample(rows: int) -> tuple[Tensor, ...]:
            logits_indices, settings = input_buffers.outputs(rows)
            logits = model.logits(ops.gather_rows(hidden, logits_indices))
            tokens = ops.sample(logits, settings)
            if host_io.overlaps:  # The next step's recording must find them at one address.
                tokens = sampled[:rows].copy_(tokens)
            return logits, tokens

        self._run_forward = forward
        self._forward = Stage(forward, limits.max_num_batched_tokens)
        self._logits_and_sample = Stage(logits_and_sample, limits.max_num_logits)
        self._records_ahead = graphs == "load" and not isinstance(self.replayer, Eager)
        if host_io.overlaps:
            self._warm_up()
        self.prepare()
        # The weights were written on this thread's stream, and will be read on another.
        host_io.wait()
        # Memory that is freed under a running step could be given to someone else.
        weakref.finalize(self, host_io.wait).atexit = False

    def _warm_up(self) -> None:
        """Run a row of padding, so that kernels are compiled and checked before any request."""
        self._input_buffers.stage([], 1, 1)
        Eager().run([(self._forward, 1), (self._logits_and_sample, 1)])

    def prepare(self) -> None:
        """With `graphs="load"`, make every recording now. Nothing may be in flight."""
        if self._records_ahead:
            self.cache.grow_fully()  # Or else the first request would move it, and void them.
            self._input_buffers.stage([], self._forward.max_rows, self._logits_and_sample.max_rows)
            with torch.no_grad():
                self.replayer.prepare(self._forward)
                self.replayer.prepare(self._logits_and_sample)

    def launch(self, plan: Sequence[ScheduledSeq]) -> InFlightStep:
        started = time.monotonic()
        rows = outputs = 0
        can_overlap = True
        aux_hidden_states: dict[int, Tensor] = {}
        for seq, _, token_ids, sampled_rows in plan:
            rows += len(token_ids)
            outputs += sampled_rows
            if sampled_rows > 1 or seq.needs_host_sync:
                can_overlap = False
                for layer in seq.hidden_states:
                    aux_hidden_states[layer % (self.model.layer_count + 1)] = self._hidden
        padded_rows = self.replayer.padded(self._forward, rows)
        padded_outputs = self.replayer.padded(self._logits_and_sample, outputs) if outputs else 0
        self._input_buffers.stage(plan, padded_rows, padded_outputs)
        stages = [(self._logits_and_sample, padded_outputs)] if outputs else []
        if aux_hidden_states:  # A recording keeps no layer's output.
            self._run_forward(rows, aux_hidden_states)
        else:
            stages.insert(0, (self._forward, padded_rows))
        attempts = self.replayer.attempts
        results = self.replayer.run(stages) if stages else ()
        recorded = self.replayer.attempts > attempts
        logits, sampled = results or (None, self._sampled)
        read = self.host_io.fetch(sampled, outputs)
        return InFlightStep(
            plan,
            rows,
            started,
            can_overlap,
            self._hidden,
            aux_hidden_states,
            logits,
            read,
            recorded,
        )

    def collect(self, step: InFlightStep) -> list[int]:
        """Wait for a step, and return the token that was sampled for each output row."""
        return step.read_tokens()


def _feed_back(token_ids: Tensor, sampled: Tensor) -> None:
    """Replace each id `~row` by that row's last sample. One that failed, as -1, becomes 0."""
    fed = sampled.index_select(0, (~token_ids).clamp_(min=0)).clamp_(min=0)
    torch.where(token_ids < 0, fed, token_ids, out=token_ids)
