"""Chooses each step's drafts: those that raise the tokens made in a second, and no others."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..engine.drafter import Draftable
from .base import Draft, DraftBudget, DraftSource
from .cost import StepCost

if TYPE_CHECKING:
    from ..engine.runner.model_runner import ModelRunner

logger = logging.getLogger(__name__)

_LONGEST = 24
# With a first token this likely, later and dearer sources are not asked.
_CONFIDENT = 0.7
# What a row costs at the least, in tokens, apart from the model: staging, sampling, a mask.
_ROW_OVERHEAD = 0.04
# Waiting for a step's tokens leaves the device idle while the host plans the next.
_WORTH_LOSING_OVERLAP = 1.2
_STEPS_BETWEEN_PROBES = 64
# After a plan with no gain, drafting is skipped for the batch size divided by this many steps.
_SAMPLES_FOR_A_STEP_OF_REST = 6


class Policy:
    """A `Drafter` over sources, cheapest first. `fixed_length` turns the adapting off."""

    def __init__(
        self,
        sources: Sequence[DraftSource],
        fixed_length: int | None,
        runners: Sequence[ModelRunner] = (),
    ) -> None:
        self.runners = runners
        self._sources = sources
        self._fixed_length = fixed_length
        self._cost = StepCost()
        self._steps_since_draft = 0
        self._resting_steps = 0
        self._has_warned = False

    def draft(self, decoding: Sequence[Draftable], room: int, prompt_rows: int) -> None:
        if room <= 0:
            return
        if self._fixed_length is not None:
            budget = DraftBudget(min(self._fixed_length, room), 0, 0)
            for sample, propose in self._propose(decoding, budget):
                sample.draft = propose.tokens[:]
            return
        for sample, draft in self._plan(decoding, room, len(decoding) + prompt_rows)[1]:
            sample.draft = draft
            self._steps_since_draft = 0

    def might_draft(self, decoding: Sequence[Draftable]) -> bool:
        rows = len(decoding)
        if self._fixed_length is not None:
            return True
        if not all(source.is_cheap for source in self._sources):
            return self._row_price(rows) < _CONFIDENT
        return self._plan(decoding, _LONGEST * rows, rows)[0] > _WORTH_LOSING_OVERLAP

    def observe(self, rows: int, seconds: float) -> None:
        self._cost.observe(rows, seconds)
        self._steps_since_draft += 1
        self._resting_steps -= 1

    def release(self, sample: Draftable) -> None:
        for source in self._sources:
            try:
                source.release(sample)
            except BaseException as error:
                self._warn(error)

    def free_memory(self) -> None:
        for source in self._sources:
            source.free_memory()

    def _row_price(self, rows: int) -> float:
        """The acceptance probability at which one more draft token breaks even.

        That is the share by which the token lengthens a step of `rows`, times the `rows` tokens
        that the step makes, plus the token's cost outside the model.
        """
        relative = self._cost.relative
        return rows * (relative(rows + 1) / relative(rows) - 1) + _ROW_OVERHEAD

    def _plan(
        self, decoding: Sequence[Draftable], room: int, rows: int
    ) -> tuple[float, list[tuple[Draftable, list[int]]]]:
        """The best drafts for a step that has `rows` without them, and the speed-up they give."""
        # The cost of wider steps is learnt only from wider steps.
        probing = self._steps_since_draft >= _STEPS_BETWEEN_PROBES
        price = self._row_price(rows)
        if not probing and (price >= 1 or self._resting_steps > 0):
            return 1, []
        seconds = self._cost.seconds(rows)
        min_accept_prob = min(price, _CONFIDENT) if probing else price
        budget = DraftBudget(min(_LONGEST, room), min_accept_prob, rows / seconds if seconds else 0)
        drafts = self._propose(decoding, budget)
        # A draft's chances fall along it, so every prefix of this ranking is a set of drafts.
        ranked = sorted(
            (-chance, index)
            for index, (_, propose) in enumerate(drafts)
            for chance in propose.accept_probs
            if chance >= min_accept_prob
        )[:room]
        speed_up, count = self._best_prefix([-chance for chance, _ in ranked], rows)
        if probing:
            self._steps_since_draft = 0
            count = max(count, rows // 8 + 1)
        if speed_up < 1.02:  # For a large batch, looking is itself a cost.
            self._resting_steps = len(decoding) // _SAMPLES_FOR_A_STEP_OF_REST
        lengths = Counter(index for _, index in ranked[:count])
        return speed_up, [(drafts[i][0], drafts[i][1].tokens[:n]) for i, n in lengths.items()]

    def _best_prefix(self, accept_probs: list[float], rows: int) -> tuple[float, int]:
        relative = self._cost.relative
        plain_rate = rows / relative(rows)
        tokens, best = float(rows), (1.0, 0)
        for count, chance in enumerate(accept_probs, 1):
            tokens += chance - _ROW_OVERHEAD
            speed_up = tokens / relative(rows + count) / plain_rate
            if speed_up < best[0]:
                break
            best = (speed_up, count)
        return best

    def _propose(
        self, samples: Sequence[Draftable], budget: DraftBudget
    ) -> list[tuple[Draftable, Draft]]:
        best: dict[int, tuple[Draftable, Draft]] = {}
        for source in self._sources:
            try:
                drafts = source.propose(samples, budget) if samples else ()
            except BaseException as error:  # Even SystemExit from a proposer costs only speed.
                self._warn(error)
                continue
            unsure = []
            for sample, propose in zip(samples, drafts, strict=True):
                if propose is None or not propose.tokens:
                    unsure.append(sample)
                    continue
                if sample.id not in best or sum(propose.accept_probs) > sum(
                    best[sample.id][1].accept_probs
                ):
                    best[sample.id] = (sample, propose)
                if propose.accept_probs[0] < _CONFIDENT:
                    unsure.append(sample)
            samples = unsure
        return list(best.values())

    def _warn(self, error: BaseException) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Drafting failed, which costs speed only. Later failures are not logged.",
                exc_info=error,
            )
