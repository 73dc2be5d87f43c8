"""Gives a finished step's tokens to its sequences, in one pass, and updates the counters."""

from __future__ import annotations

import contextlib
from collections import Counter, abc
from dataclasses import dataclass, field

import torch

from ..errors import LLMError
from .ops.request_table import REJECTED
from .output_queue import OutputQueue
from .runner.inspection import Inspected, Inspection
from .runner.step_output import StepOutput
from .scheduler.output import ScheduledSeq, ScheduledStep
from .scheduler.sequence import Sequence
from .types import FinishInfo


def plan_inspections(step: ScheduledStep) -> dict[Sequence, Inspection]:
    """The rows whose hidden states or prompt logprobs are wanted, and not yet collected."""
    inspections = {}
    for seq, scheduled, row, _ in step.rows():
        if not seq.hidden_states and (seq.prompt_logprobs is None or scheduled.start is None):
            continue
        rows, next_token_ids = range(row, row + scheduled.num_tokens), []
        if scheduled.start is not None:
            first = max(scheduled.start, seq.num_inspected)
            rows = rows[first - scheduled.start :]
            if seq.prompt_logprobs is not None:
                next_token_ids = seq.tokens[
                    first + 1 : min(first + 1 + len(rows), seq.prompt_length)
                ]
        if rows:
            top = seq.sampling.prompt_logprobs or 0
            inspections[seq] = Inspection(rows, list(seq.hidden_states), next_token_ids, top)
    return inspections


@dataclass
class Commit:
    """Appends one step's tokens, and lists the sequences that the core has to act on."""

    output: StepOutput
    totals: Counter[str]
    now: float
    due: dict[Sequence, None]
    """The scheduler's list of the sequences that it has to look at."""
    with_news: list[OutputQueue]
    ended: list[Sequence] = field(default_factory=list)
    """Those that have finished or failed."""
    cut_short: list[Sequence] = field(default_factory=list)
    """Those of which the device has accepted more tokens than the host."""

    def run(self, step: ScheduledStep, inspected: abc.Mapping[Sequence, Inspected]) -> None:
        self.totals["steps"] += 1
        self._commit_decodes(step.decodes)
        for seq, scheduled, _, row in step.rows():
            self._commit_other(seq, scheduled, row, inspected.get(seq))

    def _commit_decodes(self, decodes: abc.Iterable[Sequence]) -> None:
        """This runs for nearly every token, so the common case makes no call of ours."""
        with_news, due, generated = self.with_news, self.due, 0
        rows = self.output.logprobs
        for row, (seq, token) in enumerate(zip(decodes, self.output.token_ids, strict=False)):
            if seq.ended:
                continue
            tokens, output = seq.tokens, seq.output
            length = len(tokens) + 1
            if (
                token < 0
                or token in seq.stop_tokens
                or length >= seq.max_length
                or seq.stop_watcher
            ):
                generated += self._append(seq, row)
                self._notify(seq)
                continue
            if (logprobs := output.logprobs) is not None:
                if logprobs.width == 1:
                    logprobs.token_ids.append(token)
                    logprobs.logprobs.append(rows.logprobs[row * rows.width])
                else:
                    logprobs.append_from(rows, row)
            tokens.append(token)
            output.token_ids.append(token)
            generated += 1
            if length >= seq.due_at:
                due[seq] = None
            if seq.streams:
                with_news.append(seq.group.output_queue)
        self.totals["generated_tokens"] += generated

    def _commit_other(
        self, seq: Sequence, scheduled: ScheduledSeq, row: int, inspected: Inspected | None
    ) -> None:
        start = len(seq.tokens) - 1 if scheduled.start is None else scheduled.start
        end = start + scheduled.num_tokens
        if scheduled.num_logits and seq.error is None:
            self._accept(seq, range(row, row + scheduled.num_logits))
            end = len(seq.tokens) - 1
        elif end == seq.max_length:  # The prompt was all that it asked for.
            seq.finish_reason = "length"
        if inspected is not None and seq.error is None:
            for layer, rows in inspected.hidden_states.items():
                seq.hidden_states[layer].append(rows[: end - max(start, seq.num_inspected)])
            if seq.prompt_logprobs is not None:
                seq.prompt_logprobs.extend(inspected.prompt_logprobs())
            seq.num_inspected = end
        if scheduled.num_logits or seq.finish_reason or seq.error:
            if not seq.first_token_at and seq.error is None:
                count_prompt(seq, self.totals, self.now)
            self._notify(seq)

    def _accept(self, seq: Sequence, rows: range) -> None:
        """Append the tokens that the device has accepted, for as long as the host agrees."""
        verified = [row for row in rows if self.output.token_ids[row] != REJECTED]
        count = 0
        for row in verified:
            if count and not seq.next_mask_was_right():
                self.cut_short.append(seq)
                break
            count += self._append(seq, row)
            if seq.finish_reason or seq.error:
                break
        self.totals["generated_tokens"] += count
        if drafted := len(rows) - 1:
            # Every verified token but the last was in the draft.
            accepted = min(count, len(verified) - 1)
            seq.drafted_tokens += drafted
            seq.accepted_tokens += accepted
            self.totals["drafted_tokens"] += drafted
            self.totals["accepted_tokens"] += accepted

    def _append(self, seq: Sequence, row: int) -> bool:
        if (token := self.output.token_ids[row]) < 0:
            seq.error = LLMError(
                f"No token can be sampled after {len(seq.tokens) - seq.prompt_length} output "
                "tokens: the logits hold NaN, or every token is ruled out. Check "
                "logits_processors, logit_bias, allowed_token_ids, bad_words and constraints; a "
                "float16 model may need dtype='bfloat16'."
            )
            return False
        if seq.output.logprobs is not None:
            seq.output.logprobs.append_from(self.output.logprobs, row)
        try:
            seq.append(token)
        except Exception as error:
            seq.error = error
        return seq.error is None

    def _notify(self, seq: Sequence) -> None:
        if seq.finish_reason or seq.error:
            self.ended.append(seq)
            return
        if len(seq.tokens) >= seq.due_at:
            self.due[seq] = None
        if seq.streams:
            self.with_news.append(seq.group.output_queue)


def count_prompt(seq: Sequence, totals: Counter[str], now: float) -> None:
    """Note that a sample's prompt is done. A request's prompt counts once."""
    seq.first_token_at = now
    if seq.output.index == 0:
        totals["prompt_tokens"] += seq.prompt_length
        totals["cached_tokens"] += seq.cached_tokens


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


def clear_callers(error: BaseException) -> None:
    """A notebook keeps an error's frames and so their callers', which hold the weights."""
    frame = error.__traceback__.tb_frame if error.__traceback__ else None
    while frame := frame and frame.f_back:
        with contextlib.suppress(RuntimeError):  # It still runs, and holds only the core.
            frame.clear()
