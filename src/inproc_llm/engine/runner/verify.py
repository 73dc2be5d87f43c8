"""Turns a step's logits into accepted tokens: steering, and checking drafts."""

from __future__ import annotations

from array import array
from collections import abc
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import LLMError
from ..memory import in_pieces
from ..ops import Ops
from ..ops.types import SAMPLE_ROW_WORDS, LogitEdits
from ..scheduler.scheduler import ScheduledSeq
from ..scheduler.sequence import Sequence
from .input_buffers import sample_row


@dataclass(slots=True)
class _Cursor:
    """A steered sequence's next output row, and the draft that is left to check."""

    seq: Sequence
    row: int
    draft: list[int]
    mask: bytes | None = None


def accept_tokens(
    ops: Ops, plan: abc.Sequence[ScheduledSeq], logits: Tensor, sampled: list[int]
) -> None:
    """Append to each sequence the tokens that it would have sampled with no draft.

    Each row's noise depends on its position alone, so taking the model's own samples for as long
    as they equal the draft changes nothing but the number of steps.
    """
    cursors = []
    row = 0
    for seq, _, token_ids, outputs in plan:
        if not outputs or seq.ended or seq.error is not None:
            pass
        elif seq.needs_logit_processing:
            cursors.append(_Cursor(seq, row, token_ids[len(token_ids) - outputs + 1 :]))
        elif outputs == 1:
            _accept(seq, sampled[row], None)
        else:
            for offset, drafted in enumerate([*token_ids[1:], None]):
                if not _accept(seq, sampled[row + offset], drafted):
                    break
        row += outputs
    # Steering depends on the tokens before, so these go one draft position at a time.
    while cursors:
        needs_logit_processing = [cursor for cursor in cursors if _is_steered_now(cursor)]
        in_pieces(lambda some: _resample(ops, some, logits, sampled), needs_logit_processing)
        cursors = [cursor for cursor in cursors if _advance(cursor, sampled[cursor.row])]


def _accept(seq: Sequence, token: int, drafted: int | None) -> bool:
    """Append a token, and say whether the next row of the draft is still valid."""
    if token < 0:
        seq.error = LLMError(
            f"No token can be sampled after {len(seq.tokens) - seq.prompt_length} output tokens: "
            "the logits hold NaN, or every token is ruled out. Check logits_processors, "
            "logit_bias and constraints; a float16 model may need dtype='bfloat16'."
        )
        return False
    try:
        seq.append(token)
    except Exception as error:
        seq.error = error
        return False
    return token == drafted and seq.finish_reason is None


def _advance(cursor: _Cursor, token: int) -> bool:
    drafted = cursor.draft.pop(0) if cursor.draft else None
    cursor.row += 1
    return cursor.seq.error is None and _accept(cursor.seq, token, drafted)


def _is_steered_now(cursor: _Cursor) -> bool:
    """If not, the token that the recording sampled stands."""
    seq = cursor.seq
    try:
        cursor.mask = seq.guide.mask() if seq.guide is not None else None
    except Exception as error:
        seq.error = error
        return False
    penalised = seq.penalties is not None and seq.penalties.active
    return cursor.mask is not None or penalised or bool(seq.sampling.logits_processors)


def _resample(ops: Ops, cursors: abc.Sequence[_Cursor], logits: Tensor, sampled: list[int]) -> None:
    if not cursors:
        return
    rows = ops.upload(array("i", [cursor.row for cursor in cursors]))
    scores = ops.edit_logits(logits, rows, _edits(ops, cursors, logits.shape[1]))
    for index, cursor in enumerate(cursors):
        if cursor.seq.sampling.logits_processors:
            _run_processors(cursor, scores[index])
    settings = b"".join(sample_row(cursor.seq, len(cursor.seq.tokens)) for cursor in cursors)
    tokens = ops.sample(scores, ops.upload(array("i", settings), SAMPLE_ROW_WORDS))
    stuck = []
    for cursor, token in zip(cursors, ops.download(tokens, len(cursors)), strict=True):
        sampled[cursor.row] = token
        # A constraint that is complete may end the sample before `min_tokens`.
        penalties = cursor.seq.penalties
        if token < 0 and cursor.mask is not None and penalties and penalties.allow_stopping():
            stuck.append(cursor)
    _resample(ops, stuck, logits, sampled)


def _edits(ops: Ops, cursors: abc.Sequence[_Cursor], width: int) -> LogitEdits:
    starts, tokens, penalties, shifts = array("i", [0]), array("i"), array("f"), array("f")
    for cursor in cursors:
        if (own := cursor.seq.penalties) is not None:
            tokens += own.tokens
            penalties += own.penalties
            shifts += own.shifts
        starts.append(len(tokens))
    masks = None
    if any(cursor.mask is not None for cursor in cursors):
        words = -(-width // 32)
        joined = b"".join(cursor.mask or b"\xff" * (4 * words) for cursor in cursors)
        masks = ops.upload(array("i", joined), words)
    upload = ops.upload
    return LogitEdits(upload(starts), upload(tokens), upload(penalties), upload(shifts), masks)


def _run_processors(cursor: _Cursor, scores: Tensor) -> None:
    """Apply a request's own functions to its row, in place. One that fails, fails alone."""
    seq = cursor.seq
    try:
        result = scores.clone()
        for processor in seq.sampling.logits_processors:
            result = processor(seq.tokens[seq.prompt_length :], result)
            if not isinstance(result, Tensor) or result.shape != scores.shape:
                found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
                raise LLMError(
                    f"A logits processor must return a tensor of shape {tuple(scores.shape)}, "
                    f"but {processor!r} returned {found}."
                )
        ruled_out = scores == -torch.inf
        scores.copy_(result)
        if cursor.mask is not None:  # A processor cannot break a constraint.
            scores.masked_fill_(ruled_out, -torch.inf)
    except BaseException as error:
        # The caller's loop would take these for the end of its stream, or of the program.
        signals = isinstance(error, StopIteration | StopAsyncIteration)
        if isinstance(error, Exception) and not signals:
            seq.error = error
        else:
            seq.error = LLMError(f"A logits processor raised {error!r}.")
