"""Estimates how likely the drafts are that a speculator has left on the device."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping

from ..engine.runner.step_output import SpeculatedDraft
from ..engine.scheduler.output import ScheduledStep
from ..engine.scheduler.sequence import Sequence
from .acceptance import AcceptanceStats
from .base import Draft

# The speculator's own probability says much about a token. Kinds are split at these.
_KIND_LOGPROBS = [math.log(probability) for probability in (0.2, 0.4, 0.6, 0.8, 0.95)]
_PRIORS = (0.3, 0.45, 0.6, 0.75, 0.88, 0.96)
_OVERALL_PRIOR = (0.7,)
# Each new try costs a pass, so a bad record is forgotten slowly.
_KEPT_AT_REST = 0.994


class SpeculatedDrafts:
    def __init__(self, max_context: int) -> None:
        self._max_context = max_context
        self._latest: dict[Sequence, Draft] = {}
        self._stats: dict[Sequence, AcceptanceStats] = {}
        # How far its probabilities can be trusted is the same for all, so each sample's record
        # starts from this one.
        self._by_kind = AcceptanceStats(_PRIORS)
        self._overall = AcceptanceStats(_OVERALL_PRIOR)

    def receive(self, drafts: Mapping[Sequence, SpeculatedDraft]) -> None:
        self._latest = {}
        for seq, (token_ids, logprobs) in drafts.items():
            if (stats := self._stats.get(seq)) is None:
                stats = self._stats[seq] = AcceptanceStats(self._by_kind.rates)
            for kind, hit in stats.begin(seq.tokens):
                self._by_kind.count(kind, hit)
                self._overall.count(0, hit)
            # Past its own context, a model's guesses are noise.
            room = max(self._max_context - len(seq.tokens), 0)
            for token, logprob in zip(token_ids[:room], logprobs, strict=False):
                stats.add(token, bisect_right(_KIND_LOGPROBS, logprob))
            self._latest[seq] = stats.latest
        if not drafts:
            self._overall.fade(_KEPT_AT_REST)

    def expected(self, length: int) -> Draft:
        """A draft whose tokens the host has not seen. Zeros stand in for them."""
        rate = self._overall.rates[0]
        return Draft([0] * length, [rate**count for count in range(1, length + 1)])

    def latest_tokens(self, seq: Sequence) -> list[int]:
        """Its draft from the last step that finished, which a step in flight may be checking."""
        return self._latest[seq].tokens if seq in self._latest else []

    def ready(self, in_flight: ScheduledStep | None) -> Mapping[Sequence, Draft]:
        """The drafts that will be in the request table when the next step runs."""
        if in_flight is None:
            return self._latest
        draft = self.expected(in_flight.output.num_passes)
        return {seq: draft for seq in in_flight.speculated if seq not in in_flight.discarded}

    def release(self, seq: Sequence) -> None:
        self._stats.pop(seq, None)
        self._latest.pop(seq, None)
