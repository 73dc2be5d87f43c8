"""Chooses each step's drafts: those that raise the tokens made in a second, and no others."""

from __future__ import annotations

import itertools
import logging
from collections import Counter, abc
from typing import NamedTuple

from ..engine.drafter import DraftContext
from ..engine.runner.speculator import Speculator
from ..engine.runner.step_output import SpeculatedDraft
from ..engine.scheduler.output import DraftPlan, SchedulerOutput
from ..engine.scheduler.sequence import Sequence
from .base import Draft, DraftBudget, DraftSource
from .combine import combine
from .cost import Passes, StepCost, passes_of
from .speculated import SpeculatedDrafts

logger = logging.getLogger(__name__)

_LONGEST = 24
# With a first token this likely, later and dearer sources are not asked.
_CONFIDENT = 0.7
# What a row costs at the least, in tokens, apart from the model: sampling, a mask, bookkeeping.
_ROW_OVERHEAD = 0.04
# Waiting for a step's tokens leaves the device idle while the host plans the next.
_WORTH_LOSING_OVERLAP = 1.2
_STEPS_BETWEEN_PROBES = 64
_SHARE_FOR_PROBES = 0.005
_SMALL_GAIN = 1.15
_STEPS_BETWEEN_CHECKS = 16
# After a plan with no gain, drafting is skipped for the batch size divided by this many steps.
_SAMPLES_FOR_A_STEP_OF_REST = 6
# Looking is itself a cost. So once it has found nothing, about this many sequences stand for all.
_SCOUTS = 16
_LEAST_GAIN = 1.02


class _Candidate(NamedTuple):
    """The best draft for a sequence, from the first token after those that are in flight."""

    seq: Sequence
    draft: Draft
    probs_if_waited: list[float]
    on_device: bool


class Policy:
    """A `Drafter` over sources on the host, cheapest first, and perhaps a speculator.

    Beside a step in flight, a source drafts from the tokens that the host has. The start of its
    draft then stands for that step's tokens, and the next step checks the rest.
    """

    def __init__(
        self,
        sources: abc.Sequence[DraftSource],
        fixed_length: int | None,
        speculator: Speculator | None = None,
        draft_share: float = 1.0,
        longest: int = _LONGEST,
    ) -> None:
        """`fixed_length` turns the adapting off. `draft_share` is `StepCost`'s first guess.

        `longest` is the longest draft that the target can check.
        """
        self._longest = min(longest, _LONGEST)
        self.speculator = speculator
        self._sources = sources
        self._fixed_length = fixed_length
        self._speculated = SpeculatedDrafts(speculator.max_context if speculator else 0)
        self._cost = StepCost(draft_share)
        self._steps_since_draft = 0
        self._steps_of_small_gain = 0
        self._passes_of_small_gain = 0
        self._resting_steps = 0
        self._found_no_gain = False
        self._was_probing = False
        self._has_warned = False

    def plan(self, context: DraftContext) -> DraftPlan:
        # The cost of wider steps is learnt only from wider steps.
        probing = self._is_time_to_probe(max(len(context.decoding), 1))
        plan = DraftPlan()
        if context.decoding and context.room > 0:
            if self._fixed_length is None:
                self._plan_adaptive(plan, context, probing)
            elif context.in_flight is not None and self.speculator is None:
                plan.wait = True
            else:
                budget = DraftBudget(min(self._fixed_length, context.room), 0)
                for candidate in self._candidates(context, list(context.decoding), budget):
                    _add(plan, candidate, budget.longest)
        if self.speculator is not None and not plan.wait:
            limit = self.speculator.max_context
            plan.not_speculated.update(seq for seq in context.decoding if len(seq.tokens) >= limit)
            passes = self._fixed_length or self._best_passes(context, plan, self.speculator)
            self._was_probing = probing and self._steps_since_draft > 0
            plan.num_passes = max(passes, self._was_probing)
            plan.block_size = self.speculator.block_size
        return plan

    def observe(self, step: SchedulerOutput, seconds: float) -> None:
        passes: Passes = ()
        if self.speculator is not None:
            followed, seqs = step.num_tokens * step.speculator_follows, len(step.speculated_slots)
            passes = passes_of(self.speculator, followed, seqs, step.num_passes)
        self._cost.observe(step.num_tokens, seconds, passes)
        self._steps_since_draft += 1
        self._resting_steps -= 1

    def receive(self, drafts: abc.Mapping[Sequence, SpeculatedDraft]) -> None:
        self._speculated.receive(drafts)

    def release(self, seq: Sequence) -> None:
        self._speculated.release(seq)
        for source in self._sources:
            try:
                source.release(seq)
            except BaseException as error:
                self._warn(error)

    def free_memory(self) -> None:
        for source in self._sources:
            source.free_memory()

    def _is_time_to_probe(self, seqs: int) -> bool:
        """A probe takes a speculator's pass, so the dearer that is, the rarer they are."""
        if self._steps_since_draft < _STEPS_BETWEEN_PROBES or self.speculator is None:
            return self._steps_since_draft >= _STEPS_BETWEEN_PROBES
        relative = self._cost.relative
        extra = relative(seqs, passes_of(self.speculator, 0, seqs, 1)) / relative(seqs) - 1
        return self._steps_since_draft * _SHARE_FOR_PROBES >= extra

    def _row_price(self, rows: int) -> float:
        """The acceptance probability at which one more draft token breaks even.

        That is the share by which the token lengthens a step of `rows`, times the `rows` tokens
        that the step makes, plus the token's cost outside the model.
        """
        relative = self._cost.relative
        return rows * (relative(rows + 1) / relative(rows) - 1) + _ROW_OVERHEAD

    def _plan_adaptive(self, plan: DraftPlan, context: DraftContext, probing: bool) -> None:
        rows, room = len(context.decoding) + context.num_prompt_tokens, context.room
        price = self._row_price(rows)
        is_resting = self._resting_steps > 0 and not self._speculated.ready(context.in_flight)
        if not probing and (price >= 1 or is_resting):
            return
        has_to_wait = any(source.waiting == "required" for source in self._sources)
        if context.in_flight is not None and has_to_wait:
            plan.wait = probing or price < _CONFIDENT
            return
        least = min(price, _CONFIDENT) if probing else price
        stride = max(len(context.decoding) // _SCOUTS, 1) if self._found_no_gain else 1
        seqs = list(context.decoding)[::stride]
        candidates = self._candidates(context, seqs, DraftBudget(min(self._longest, room), least))
        # A draft's probabilities fall along it, so every prefix of this ranking is a set of drafts.
        ranked = sorted(
            (-prob, index)
            for index, candidate in enumerate(candidates)
            for prob in candidate.draft.accept_probs[: self._longest]
            if prob >= least
        )[:room]
        speed_up, count = self._best_prefix([-prob for prob, _ in ranked], rows)
        if context.in_flight is not None:
            waited = (prob for one in candidates for prob in one.probs_if_waited if prob >= least)
            if_waited, _ = self._best_prefix(sorted(waited, reverse=True)[:room], rows)
            if if_waited > _WORTH_LOSING_OVERLAP * speed_up:
                plan.wait = True
                return
        # A small gain may be an error in the cost, and only a step without drafts shows that.
        self._steps_of_small_gain = self._steps_of_small_gain + 1 if speed_up < _SMALL_GAIN else 0
        if self._steps_of_small_gain % _STEPS_BETWEEN_CHECKS == _STEPS_BETWEEN_CHECKS - 1:
            count = 0
        if probing:
            count = max(count, rows // 8 + 1)
        self._found_no_gain = 1 + (speed_up - 1) * stride < _LEAST_GAIN
        if self._found_no_gain:
            self._resting_steps = len(context.decoding) // _SAMPLES_FOR_A_STEP_OF_REST
        for index, length in Counter(index for _, index in ranked[:count]).items():
            _add(plan, candidates[index], length)
        # A speculator first has to draft, so its probe ends a step later.
        if plan.drafts or (probing and (self.speculator is None or self._was_probing)):
            self._steps_since_draft = 0

    def _best_prefix(self, accept_probs: list[float], rows: int) -> tuple[float, int]:
        """How many of these draft tokens make a step of `rows` fastest, and by what factor."""
        relative = self._cost.relative
        plain_rate = rows / relative(rows)
        tokens, best = float(rows), (1.0, 0)
        for count, prob in enumerate(accept_probs, 1):
            tokens += prob - _ROW_OVERHEAD
            speed_up = tokens / relative(rows + count) / plain_rate
            if speed_up < best[0]:
                break
            best = (speed_up, count)
        return best

    def _best_passes(self, context: DraftContext, plan: DraftPlan, speculator: Speculator) -> int:
        """How many tokens the speculator should draft, if the next step is like this one."""
        seqs = max(len(context.decoding), 1)
        drafted = seqs - len(plan.not_speculated)
        longest = min(speculator.max_draft_tokens, self._longest)
        most = min(longest, context.room // drafted) if drafted > 0 else 0
        relative = self._cost.relative
        rates, tokens = [seqs / relative(seqs, passes_of(speculator, seqs, 0, 0))], float(seqs)
        rows, checked = float(seqs), 1.0
        for passes, prob in enumerate(self._speculated.expected(most).accept_probs, 1):
            tokens += drafted * (prob - checked * _ROW_OVERHEAD)
            rows += drafted * checked
            rates.append(tokens / relative(rows, passes_of(speculator, 0, drafted, passes)))
            # Without overlap the host sees how sure the speculator is, and checks a token about as
            # often as those before it are right.
            checked = prob if context.in_flight is None else 1.0
        # A small gain may be an error in a pass's cost, and only a step without any shows that.
        is_small = max(rates) < _SMALL_GAIN * rates[0]
        self._passes_of_small_gain = self._passes_of_small_gain + 1 if is_small else 0
        if self._passes_of_small_gain % _STEPS_BETWEEN_CHECKS == _STEPS_BETWEEN_CHECKS - 1:
            return 0
        return rates.index(max(rates))

    def _candidates(
        self, context: DraftContext, seqs: list[Sequence], budget: DraftBudget
    ) -> list[_Candidate]:
        in_flight = context.in_flight
        pending = {seq: in_flight.num_pending(seq) for seq in seqs} if in_flight else {}
        budget = budget._replace(longest=budget.longest + max(pending.values(), default=0))
        best: dict[Sequence, _Candidate] = {}

        def offer(new: _Candidate) -> None:
            old = best.get(new.seq)
            if old is None or sum(new.probs_if_waited) > sum(old.probs_if_waited):
                best[new.seq] = new

        for source in self._sources:
            try:
                drafts = source.propose(seqs, budget) if seqs else ()
            except BaseException as error:  # Even SystemExit from a proposer costs only speed.
                self._warn(error)
                continue
            unsure = []
            for seq, draft in zip(seqs, drafts, strict=True):
                if draft is not None and draft.tokens:
                    count = pending.get(seq, 0)
                    if in_flight is not None and count > 1:
                        checked = in_flight.host_draft(seq) or self._speculated.latest_tokens(seq)
                        count = _expected_pending(draft, checked[: count - 1], count)
                    offer(_after_pending(seq, draft, count, source))
                if seq not in best or not _is_confident(best[seq].probs_if_waited):
                    unsure.append(seq)
            seqs = unsure
        for seq, draft in self._speculated.ready(in_flight).items():
            if seq not in context.decoding or not draft.tokens:
                continue
            if in_flight is None and seq in best:  # The host has both drafts' tokens.
                both = combine(best[seq].draft, draft)
                best[seq] = _Candidate(seq, both, both.accept_probs, both.tokens is draft.tokens)
            else:
                offer(_Candidate(seq, draft, draft.accept_probs, True))
        return list(best.values())

    def _warn(self, error: BaseException) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Drafting failed, which costs speed only. Later failures are not logged.",
                exc_info=error,
            )


def _expected_pending(draft: Draft, checked: abc.Sequence[int], most: int) -> int:
    """If `draft` is right, a step that checks another stops at the first token that differs."""
    pairs = enumerate(zip(draft.tokens, checked, strict=False), 1)
    return next((count for count, (ours, theirs) in pairs if ours != theirs), most)


def _after_pending(seq: Sequence, draft: Draft, pending: int, source: DraftSource) -> _Candidate:
    """What is left of a draft whose first `pending` tokens stand for those of a step in flight."""
    probs = draft.accept_probs
    rest = Draft(draft.tokens[pending:], probs[pending:])
    if not pending or source.waiting != "helps":
        return _Candidate(seq, rest, rest.accept_probs, False)
    # Had we waited, a wrong guess at those tokens would have been replaced by a fresh draft.
    missed = 1 - probs[min(pending, len(probs)) - 1]
    pairs = itertools.zip_longest(probs[:_LONGEST], rest.accept_probs[:_LONGEST], fillvalue=0.0)
    return _Candidate(seq, rest, [kept + missed * fresh for fresh, kept in pairs], False)


def _is_confident(accept_probs: list[float]) -> bool:
    return bool(accept_probs) and accept_probs[0] >= _CONFIDENT


def _add(plan: DraftPlan, candidate: _Candidate, length: int) -> None:
    seq, draft = candidate.seq, candidate.draft
    plan.drafts[seq] = draft.tokens[:length]
    if candidate.on_device:
        plan.on_device.add(seq)
    elif len(draft.tokens) > 1 and _is_confident(draft.accept_probs[-1:]):
        # A copy that is still likely at its end will go on, so the speculator can be spared.
        plan.not_speculated.add(seq)
