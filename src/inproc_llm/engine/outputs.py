"""Updates the counters after a step, and builds each request's output."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch

from .scheduler.scheduler import ScheduledSeq, Scheduler
from .scheduler.sequence import Sequence
from .types import EngineOutput, FinishInfo


def commit_step(
    scheduler: Scheduler, plan: Iterable[ScheduledSeq], totals: Counter[str], now: float
) -> tuple[list[Sequence], list[Sequence]]:
    """Call once the tokens are accepted. Returns the sequences that failed, and those with news."""
    totals["steps"] += 1
    generated = 0
    failed, to_report = [], []
    for chunk in plan:
        seq, start, token_ids, outputs = chunk
        if seq.ended:
            continue
        if seq.error is not None:
            failed.append(seq)
            continue
        scheduler.commit(chunk)
        if outputs:
            generated += seq.num_computed_tokens - start - len(token_ids) + outputs
        elif seq.num_computed_tokens == seq.max_length:  # The prompt was all that it asked for.
            seq.finish_reason = "length"
        else:
            continue
        if not seq.first_token_at:
            seq.first_token_at = now
            if seq.index == 0:
                totals["prompt_tokens"] += seq.prompt_length
                totals["cached_tokens"] += seq.cached_tokens
        if outputs > 1:
            _count_draft(chunk, totals)
        if seq.finish_reason is not None or seq.streams:
            to_report.append(seq)
    totals["generated_tokens"] += generated
    return failed, to_report


def take_output(seq: Sequence, finish_info: FinishInfo | None) -> EngineOutput:
    """What the caller has not yet been told."""
    logprobs = None if seq.logprobs is None else seq.logprobs[seq.reported - seq.prompt_length :]
    output = EngineOutput(seq.index, seq.tokens[seq.reported :], logprobs, finish_info)
    seq.reported = len(seq.tokens)
    return output


def _count_draft(chunk: ScheduledSeq, totals: Counter[str]) -> None:
    seq, start, token_ids, outputs = chunk
    accepted = seq.num_computed_tokens - start - 1
    # A last token that equals its draft was accepted too, though its row goes unused.
    accepted += token_ids[accepted + 1 : accepted + 2] == seq.tokens[-1:]
    seq.drafted_tokens += outputs - 1
    seq.accepted_tokens += accepted
    totals["drafted_tokens"] += outputs - 1
    totals["accepted_tokens"] += accepted


def finish_info_of(
    seq: Sequence, now: float, exported_cache: list[memoryview] | None
) -> FinishInfo:
    assert seq.finish_reason is not None
    hidden_states = {layer: torch.cat(parts) for layer, parts in seq.hidden_states.items() if parts}
    return FinishInfo(
        reason=seq.finish_reason,
        matched_stop=seq.matched_stop,
        cached_tokens=seq.cached_tokens,
        drafted_tokens=seq.drafted_tokens,
        accepted_tokens=seq.accepted_tokens,
        first_token_at=seq.first_token_at,
        finished_at=now,
        prompt_logprobs=seq.prompt_logprobs,
        hidden_states=hidden_states or None,
        exported_cache=exported_cache,
    )
