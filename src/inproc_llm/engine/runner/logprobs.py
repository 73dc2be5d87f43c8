"""Gathers what sequences asked to see of a step: logprobs and hidden states."""

from __future__ import annotations

from array import array
from collections import abc

import torch
from torch import Tensor

from ..memory import in_pieces
from ..models.base import Model
from ..ops import Ops
from ..scheduler.scheduler import ScheduledSeq
from ..scheduler.sequence import Sequence
from ..types import RawLogprob
from .model_runner import InFlightStep

# Logits of a long prompt would not fit in memory at once.
_PROMPT_ROWS_AT_ONCE = 128


def inspect_step(model: Model, step: InFlightStep) -> None:
    """Call once the step's tokens are accepted."""
    wanted: list[tuple[Sequence, int, int]] = []
    first_row = first_output = 0
    for chunk in step.plan:
        seq, start, token_ids, outputs = chunk
        if outputs and seq.logprobs is not None and not seq.ended:
            new_tokens = seq.tokens[start + len(token_ids) - outputs + 1 :]
            wanted += [(seq, first_output + n, token) for n, token in enumerate(new_tokens)]
        if seq.inspects and seq.error is None and not seq.ended:
            _inspect_rows(model, step, chunk, first_row)
        first_row += len(token_ids)
        first_output += outputs

    def add_logprobs(some: abc.Sequence[tuple[Sequence, int, int]]) -> None:
        assert step.logits is not None
        sequences, rows, tokens = zip(*some, strict=True)
        most = max(seq.sampling.logprobs for seq in sequences)
        entries = _logprobs(model.ops, step.logits, rows, tokens, most)
        for seq, (ids, logprobs) in zip(sequences, entries, strict=True):
            kept = seq.sampling.logprobs + 1
            seq.logprobs.append(RawLogprob(ids[:kept], logprobs[:kept]))

    in_pieces(add_logprobs, wanted)


def _inspect_rows(model: Model, step: InFlightStep, chunk: ScheduledSeq, first_row: int) -> None:
    """Take the positions that are new: not rejected drafts, and not run before a preemption."""
    seq, ops = chunk.sequence, model.ops
    begin, end = max(chunk.start, seq.inspected), chunk.valid_end
    if begin >= end:
        return
    seq.inspected = end
    shift = first_row - chunk.start
    for layer, parts in seq.hidden_states.items():
        rows = step.aux_hidden_states[layer % (model.layer_count + 1)][begin + shift : end + shift]
        parts.append(rows.to("cpu", torch.float32, copy=True))
    if seq.prompt_logprobs is None:
        return
    entries = seq.prompt_logprobs

    def add_logprobs(positions: abc.Sequence[int]) -> None:
        start, stop = positions[0], positions[-1] + 1
        logits = model.logits(step.hidden[start + shift : stop + shift])
        following = seq.tokens[start + 1 : stop + 1]
        top = seq.sampling.prompt_logprobs or 0
        entries.extend(_logprobs(ops, logits, range(stop - start), following, top))

    end = min(end, seq.prompt_length - 1)
    for start in range(begin, end, _PROMPT_ROWS_AT_ONCE):
        in_pieces(add_logprobs, range(start, min(start + _PROMPT_ROWS_AT_ONCE, end)))


def _logprobs(
    ops: Ops, logits: Tensor, rows: abc.Iterable[int], tokens: abc.Iterable[int], top: int
) -> list[RawLogprob]:
    chosen = array("i", tokens)
    ids, values = ops.logprobs(logits, ops.upload(array("i", rows)), ops.upload(chosen), top)
    return list(map(RawLogprob, ops.download(ids, len(chosen)), ops.download(values, len(chosen))))
