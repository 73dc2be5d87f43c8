"""The host's part in sampling a step: the masks of guides, and users' logits processors."""

from __future__ import annotations

from array import array
from collections import abc
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import LLMError
from ..protocols import MaskRequest
from .runner.sampler import ScoreHook
from .runner.step_output import SpeculatedDraft
from .scheduler.output import ScheduledStep
from .scheduler.sequence import Sequence


class _Steered(NamedTuple):
    seq: Sequence
    row: int
    """Its first row of logits."""
    draft: abc.Sequence[int]


def is_steered(step: ScheduledStep) -> bool:
    return any(scheduled.num_logits and seq.is_steered for seq, scheduled in step.others.items())


class StepSteering:
    """A `Steering`. The steps before must be finished, so that the host has every token.

    A sequence whose guide or processor fails gets the error, and fails alone.
    """

    def __init__(
        self,
        step: ScheduledStep,
        speculated: abc.Mapping[Sequence, SpeculatedDraft],
        vocab_size: int,
    ) -> None:
        self._mask_bytes = 4 * -(-vocab_size // 32)
        self._masked_rows: set[int] = set()
        self._steered = []
        for seq, scheduled, _, row in step.rows():
            if scheduled.num_logits and seq.is_steered and seq.error is None:
                seq.rewind_guide()
                draft: abc.Sequence[int] = ()
                if scheduled.num_logits > 1:
                    draft = scheduled.token_ids or speculated[seq].token_ids
                self._steered.append(_Steered(seq, row, draft[: scheduled.num_logits - 1]))

    def write_masks(self, masks: memoryview, mask_rows: array[int]) -> int:
        guided = [(one, one.seq.guide) for one in self._steered if one.seq.guide is not None]
        if not guided:
            return 0
        requests = [MaskRequest(guide, one.draft) for one, guide in guided]
        results, count = requests[0].guide.mask_writer.write(requests, masks)
        for ((seq, first_row, _), _), indices in zip(guided, results, strict=True):
            if isinstance(indices, Exception):
                seq.error = indices
                continue
            for row, index in enumerate(indices, first_row):
                if index is not None:
                    self._masked_rows.add(row)
                    mask = masks[index * self._mask_bytes :][: self._mask_bytes]
                    mask_rows[2 * row], mask_rows[2 * row + 1] = index, _has_to_stop(seq, mask)
        return count

    @property
    def run_processors(self) -> ScoreHook | None:
        needed = any(one.seq.sampling.logits_processors for one in self._steered)
        return self._run_processors if needed else None

    def _run_processors(self, scores: Tensor, sample: abc.Callable[[int], int]) -> None:
        for seq, first_row, draft in self._steered:
            if not seq.sampling.logits_processors:
                continue
            output_ids = seq.tokens[seq.prompt_length :]
            for row, drafted in enumerate([*draft, None], first_row):
                is_bound = row in self._masked_rows or bool(seq.sampling.allowed_token_ids)
                _process(seq, output_ids, scores[row], is_bound)
                # A processor may keep state, so it is never shown a row that will be dropped.
                if drafted is None or seq.error or drafted in seq.stop_tokens:
                    break
                if sample(row) != drafted or not _advance_guide(seq, drafted):
                    break
                output_ids.append(drafted)


def _advance_guide(seq: Sequence, token: int) -> bool:
    try:
        return seq.advance_guide_early(token)
    except Exception as error:
        seq.error = error
        return False


def _has_to_stop(seq: Sequence, mask: memoryview) -> bool:
    """Whether the mask allows only stop tokens: a complete constraint outranks `min_tokens`."""
    if len(seq.tokens) - seq.prompt_length >= seq.sampling.min_tokens:
        return False
    return not int.from_bytes(mask, "little") & ~sum(1 << token for token in seq.stop_tokens)


def _process(seq: Sequence, output_ids: list[int], scores: Tensor, is_bound: bool) -> None:
    """Apply a request's own functions to one of its rows, in place."""
    try:
        result = scores.clone()
        for processor in seq.sampling.logits_processors:
            result = processor(output_ids[:], result)
            if not isinstance(result, Tensor) or result.shape != scores.shape:
                found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
                raise LLMError(
                    f"A logits processor must return a tensor of shape {tuple(scores.shape)}, "
                    f"but {processor!r} returned {found}."
                )
        ruled_out = scores == -torch.inf
        scores.copy_(result)
        if is_bound:  # A processor cannot break a constraint.
            scores.masked_fill_(ruled_out, -torch.inf)
    except BaseException as error:
        # The caller's loop would take these for the end of its stream, or of the program.
        signals = isinstance(error, StopIteration | StopAsyncIteration)
        if isinstance(error, Exception) and not signals:
            seq.error = error
        else:
            seq.error = LLMError(f"A logits processor raised {error!r}.")
