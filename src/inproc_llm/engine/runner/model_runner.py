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
from ..scheduler.scheduler import Chunk
from .input_buffers import Staging
from .kv_cache import KvCache


@dataclass(frozen=True)
class Launched:
    """A step that may still be running. Its tensors are valid until the next launch."""

    plan: Sequence[Chunk]
    rows: int
    started: float
    tokens_only: bool
    """It checks no draft and nobody will read its tensors, so the next step need not wait."""
    hidden: Tensor
    taps: dict[int, Tensor]
    """The hidden states of each layer that a sequence in the plan asked for."""
    logits: Tensor | None
    read_tokens: Callable[[], list[int]]
    recorded: bool
    """It also made a recording, so its time says nothing about other steps."""


class Runner:
    """Where `lane.overlaps`, one more step may be launched before a step is collected."""

    @without_callers_modes()
    def __init__(self, model: Model, limits: StepLimits, max_pages: int, graphs: str | None):
        self.model = model
        ops = model.ops
        self.replayer: Replayer = ops.new_replayer() if graphs and model.recordable else Eager()
        self._staging = staging = Staging(limits, ops)
        self.lane = lane = staging.lane
        self.cache = KvCache(
            model.cache_parts, max_pages, limits.sequences, self.replayer.clear, lane.wait
        )
        self._hidden = hidden = torch.zeros(
            limits.tokens, model.hidden_size, dtype=ops.activation_dtype, device=ops.device
        )
        self._sampled = sampled = torch.zeros(limits.outputs, dtype=torch.int32, device=ops.device)
        cache = self.cache.tensors

        # Closures, not methods: a cycle through `self` would keep the weights alive after close.
        def trunk(rows: int, taps: dict[int, Tensor] | None = None) -> tuple[Tensor, ...]:
            batch = staging.batch(rows)
            if lane.overlaps:
                _feed_back(batch.token_ids, sampled)
            ops.copy(hidden[:rows], model.forward(batch, cache, taps))
            return ()

        def head(rows: int) -> tuple[Tensor, ...]:
            output_rows, settings = staging.outputs(rows)
            logits = model.logits(ops.gather_rows(hidden, output_rows))
            tokens = ops.sample(logits, settings)
            if lane.overlaps:  # The next step's recording must find them at one address.
                tokens = sampled[:rows].copy_(tokens)
            return logits, tokens

        self._tapped_trunk = trunk
        self._trunk = Stage(trunk, limits.tokens)
        self._head = Stage(head, limits.outputs)
        self._records_ahead = graphs == "load" and not isinstance(self.replayer, Eager)
        if lane.overlaps:
            self._warm_up()
        self.prepare()
        # The weights were written on this thread's stream, and will be read on another.
        lane.wait()
        # Memory that is freed under a running step could be given to someone else.
        weakref.finalize(self, lane.wait).atexit = False

    def _warm_up(self) -> None:
        """Run a row of padding, so that kernels are compiled and checked before any request."""
        self._staging.stage([], 1, 1)
        Eager().run([(self._trunk, 1), (self._head, 1)])

    def prepare(self) -> None:
        """With `graphs="load"`, make every recording now. Nothing may be in flight."""
        if self._records_ahead:
            self.cache.grow_fully()  # Or else the first request would move it, and void them.
            self._staging.stage([], self._trunk.max_rows, self._head.max_rows)
            with torch.no_grad():
                self.replayer.prepare(self._trunk)
                self.replayer.prepare(self._head)

    def launch(self, plan: Sequence[Chunk]) -> Launched:
        started = time.monotonic()
        rows = outputs = 0
        tokens_only = True
        taps: dict[int, Tensor] = {}
        for seq, _, token_ids, sampled_rows in plan:
            rows += len(token_ids)
            outputs += sampled_rows
            if sampled_rows > 1 or seq.reads_step:
                tokens_only = False
                for layer in seq.hidden_states:
                    taps[layer % (self.model.layer_count + 1)] = self._hidden
        padded_rows = self.replayer.padded(self._trunk, rows)
        padded_outputs = self.replayer.padded(self._head, outputs) if outputs else 0
        self._staging.stage(plan, padded_rows, padded_outputs)
        stages = [(self._head, padded_outputs)] if outputs else []
        if taps:  # A recording keeps no layer's output.
            self._tapped_trunk(rows, taps)
        else:
            stages.insert(0, (self._trunk, padded_rows))
        attempts = self.replayer.attempts
        results = self.replayer.run(stages) if stages else ()
        recorded = self.replayer.attempts > attempts
        logits, sampled = results or (None, self._sampled)
        read = self.lane.fetch(sampled, outputs)
        return Launched(
            plan, rows, started, tokens_only, self._hidden, taps, logits, read, recorded
        )

    def collect(self, step: Launched) -> list[int]:
        """Wait for a step, and return the token that was sampled for each output row."""
        return step.read_tokens()


def _feed_back(token_ids: Tensor, sampled: Tensor) -> None:
    """Replace each id `~row` by that row's last sample. One that failed, as -1, becomes 0."""
    fed = sampled.index_select(0, (~token_ids).clamp_(min=0)).clamp_(min=0)
    torch.where(token_ids < 0, fed, token_ids, out=token_ids)
