"""Runs a plan on the model: from staged token ids to sampled ids, in one replay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .geometry import StepLimits
from .kv_cache import KvCache
from .models.model import Model
from .ops.replay import Eager, Replayer, Stage
from .scheduler import Chunk
from .staging import Staging


@dataclass(frozen=True)
class Launched:
    """A step that may still be running. Its tensors are valid until the next launch."""

    plan: Sequence[Chunk]
    rows: int
    outputs: int
    hidden: Tensor
    taps: dict[int, Tensor]
    """The hidden states of each layer that a sequence in the plan asked for."""
    logits: Tensor | None
    sampled: Tensor | None


class Runner:
    def __init__(self, model: Model, limits: StepLimits, max_pages: int, graphs: str | None):
        self.model = model
        ops = model.ops
        self.replayer: Replayer = ops.new_replayer() if graphs and model.recordable else Eager()
        self.cache = KvCache(model.cache_parts, max_pages, limits.sequences, self.replayer.clear)
        self._staging = staging = Staging(limits, ops.device)
        self._hidden = hidden = torch.empty(
            limits.tokens, model.hidden_size, dtype=ops.activation_dtype, device=ops.device
        )
        cache = self.cache.tensors

        # Closures, not methods: a cycle through `self` would keep the weights alive after close.
        def trunk(rows: int, taps: dict[int, Tensor] | None = None) -> tuple[Tensor, ...]:
            ops.copy(hidden[:rows], model.forward(staging.batch(rows), cache, taps))
            return ()

        def head(rows: int) -> tuple[Tensor, ...]:
            output_rows, settings = staging.outputs(rows)
            logits = model.logits(ops.gather_rows(hidden, output_rows))
            return logits, ops.sample(logits, settings)

        self._tapped_trunk = trunk
        self._trunk = Stage(trunk, limits.tokens)
        self._head = Stage(head, limits.outputs)
        if graphs == "load":
            self.replayer.prepare(self._trunk)
            self.replayer.prepare(self._head)

    def launch(self, plan: Sequence[Chunk]) -> Launched:
        rows = outputs = 0
        taps: dict[int, Tensor] = {}
        for seq, _, token_ids, sampled_rows in plan:
            rows += len(token_ids)
            outputs += sampled_rows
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
        results = self.replayer.run(stages) if stages else ()
        logits, sampled = results or (None, None)
        return Launched(plan, rows, outputs, self._hidden, taps, logits, sampled)

    def collect(self, step: Launched) -> list[int]:
        """Wait for a step, and return the token that was sampled for each output row."""
        return [] if step.sampled is None else self.model.ops.download(step.sampled, step.outputs)
