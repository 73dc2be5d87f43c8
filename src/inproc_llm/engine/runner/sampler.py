"""The second half of a step: logits, penalties and masks, sampling, logprobs and verification."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..limits import StepLimits
from ..memory import reserve
from ..models.base import Model
from ..ops.host_io import HostIO
from ..ops.replay import Stage
from ..ops.request_table import LIST_START
from ..scheduler.output import SchedulerOutput
from .input_buffers import InputBuffers
from .regions import Regions
from .step_output import OutputBuffers
from .token_state import edit_flags, initial_state, token_state_shape

# The cells of the token state that fit in one upload. More take several.
_CELLS_AT_ONCE = 8192

ScoreHook = Callable[[Tensor, Callable[[int], int]], None]
"""Changes the edited logits in place. Its second argument tells what a row would now sample."""


class Steering(Protocol):
    """The host's part in sampling a step."""

    @property
    def run_processors(self) -> ScoreHook | None: ...

    def write_masks(self, masks: memoryview, mask_rows: array[int]) -> int:
        """Fill both as `Ops.edit_logits` takes them, and return the number of masks."""


class Variant(NamedTuple):
    """Which optional parts a step needs. Each variant is a stage, recorded on first need."""

    edits: bool = False
    penalties: bool = False
    logprobs: bool = False


@dataclass(frozen=True)
class _Tensors:
    """What the stage reads and writes. It refers to no `Stage`, so there is no reference cycle."""

    model: Model
    hidden: Tensor
    inputs: InputBuffers
    outputs: OutputBuffers
    edits: Regions
    masks: Tensor
    floors: Tensor

    def run(
        self,
        variant: Variant,
        token_state: Tensor | None,
        rows: int,
        hook: ScoreHook | None = None,
        logprobs: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        ops, inputs, outputs = self.model.ops, self.inputs, self.outputs
        settings, floors = inputs.settings[:rows], self.floors[:rows]
        logits = self.model.logits(ops.gather_rows(self.hidden, inputs.logits_indices[:rows]))
        scores = None
        if token_state is not None:
            self.start_sequences(token_state)
        if variant.edits:
            mask_rows = self.edits["mask_rows"].view(-1, 2)[:rows]
            scores = ops.edit_logits(
                logits, settings, inputs.table, token_state, self.masks, mask_rows
            )
            if hook is not None:
                # With floors, which are written again below, it is the kernel that was warmed up.
                sample = partial(ops.sample, floors=floors[:1])
                hook(scores, lambda n: int(sample(scores[n : n + 1], settings[n : n + 1])))
        tokens = ops.sample(logits if scores is None else scores, settings, floors)
        if variant.logprobs:
            ids, values = logprobs or (outputs.logprob_ids[:rows], outputs.logprobs[:rows])
            ops.logprobs(logits, tokens, settings, ids, values, scores, floors)
        ops.verify(tokens, inputs.schedule, inputs.table, token_state, outputs.token_ids[:rows])

    def start_sequences(self, token_state: Tensor) -> None:
        self.model.ops.fill_rows(self.edits["fills"], token_state)
        self.model.ops.scatter(self.edits["cells"], token_state)


class Sampler:
    """Chooses the variant of the sampling stage that a step needs, and uploads its inputs."""

    def __init__(
        self,
        model: Model,
        limits: StepLimits,
        host_io: HostIO,
        hidden: Tensor,
        inputs: InputBuffers,
        outputs: OutputBuffers,
    ) -> None:
        self._limits = limits
        self._device, self._vocab_size = model.ops.device, model.vocab_size
        rows, self._mask_words = limits.max_num_logits, -(-model.vocab_size // 32)
        self._edits = edits = Regions(
            host_io,
            mask_rows=2 * rows,
            fills=LIST_START + 4 * limits.max_num_seqs,
            cells=LIST_START + 3 * _CELLS_AT_ONCE,
            masks=rows * self._mask_words,
        )
        masks = edits["masks"].view(rows, self._mask_words)
        floors = torch.zeros(rows, dtype=torch.float32, device=self._device)
        self._tensors = _Tensors(model, hidden, inputs, outputs, edits, masks, floors)
        self._token_state: Tensor | None = None
        self._stages: dict[Variant, Stage] = {}
        self._penalised: set[int] = set()
        self._num_logprobs: dict[int, int] = {}
        """For each slot whose sequence wants logprobs, how many alternatives it wants."""

    def reserve_token_state(self) -> None:
        """The counts and biases of all slots are large, so they wait for a request that has any."""
        if self._token_state is None:
            shape = token_state_shape(self._limits.max_num_seqs, self._vocab_size)
            if self._device.type == "cpu":
                self._token_state = reserve(shape, torch.int32)
            else:
                self._token_state = torch.empty(shape, dtype=torch.int32, device=self._device)

    def release(self) -> None:
        """Free the token state. The caller drops the recordings."""
        self._token_state = None
        self._stages.clear()

    def choose(self, step: SchedulerOutput, is_steered: bool) -> tuple[Variant, int]:
        """The step's variant, and the most alternatives that one of its logprobs has."""
        for seq in step.new_sequences:
            self._penalised.discard(seq.slot)
            self._num_logprobs.pop(seq.slot, None)
            if edit_flags(seq.sampling):
                self._penalised.add(seq.slot)
            if seq.sampling.logprobs is not None:
                self._num_logprobs[seq.slot] = seq.sampling.logprobs
        slots = [*step.decode_slots, *(seq.slot for seq in step.others if seq.num_logits)]
        penalties = not self._penalised.isdisjoint(slots)
        most = max(map(self._num_logprobs.get, slots, itertools.repeat(-1)), default=-1)
        return Variant(penalties or is_steered, penalties, most >= 0), most

    def upload(self, step: SchedulerOutput, steering: Steering | None) -> None:
        """For a variant with edits: send the masks, and the token state of new sequences."""
        edits, fills, cells = self._edits, array("i"), array("i")
        for seq in step.new_sequences:
            if edit_flags(seq.sampling):
                own_fills, own_cells = initial_state(seq, self._vocab_size)
                fills += own_fills
                cells += own_cells
        while len(cells) > 3 * _CELLS_AT_ONCE:
            words = edits.transfer.begin_upload()
            edits.write_list(words, "fills", fills, 2)
            edits.transfer.upload(edits.write_list(words, "cells", cells[-3 * _CELLS_AT_ONCE :], 3))
            assert self._token_state is not None
            self._tensors.start_sequences(self._token_state)
            del fills[:], cells[-3 * _CELLS_AT_ONCE :]
        words = edits.transfer.begin_upload()
        edits.write_list(words, "fills", fills, 2)
        end = edits.write_list(words, "cells", cells, 3)
        mask_rows = array("i", [-1, 0]) * self._limits.max_num_logits
        masks = words[edits.start["masks"] :].cast("B")
        if steering is not None and (count := steering.write_masks(masks, mask_rows)):
            end = edits.start["masks"] + count * self._mask_words
        edits.write(words, "mask_rows", mask_rows)
        edits.transfer.upload(end)

    def stage(self, variant: Variant) -> Stage:
        if variant not in self._stages:
            run = partial(self._tensors.run, variant, self._state_for(variant))
            self._stages[variant] = Stage(run, self._limits.max_num_logits)
        return self._stages[variant]

    def run_unrecorded(
        self,
        variant: Variant,
        rows: int,
        hook: ScoreHook | None,
        wide: tuple[Tensor, Tensor] | None,
    ) -> None:
        """For Python logits processors, and for logprobs that are too `wide` for the buffers."""
        self._tensors.run(variant, self._state_for(variant), rows, hook, wide)

    def warm_up(self) -> None:
        """Run every variant on padding, so that its kernels are compiled and checked."""
        state = torch.zeros(2, self._vocab_size, dtype=torch.int32, device=self._device)
        for variant in all_variants():
            self._tensors.run(variant, state if variant.penalties else None, 1)

    def _state_for(self, variant: Variant) -> Tensor | None:
        if variant.penalties:
            self.reserve_token_state()
        return self._token_state if variant.penalties else None


def all_variants() -> Iterator[Variant]:
    for edits, penalties in ((True, True), (True, False), (False, False)):
        yield from (Variant(edits, penalties, logprobs) for logprobs in (True, False))
