"""Penalties, bias and `min_tokens`, kept up to date as sparse edits to a sample's logits."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable

from ...options import SamplingParams


class Penalties:
    """Parallel arrays with an entry for each affected token, as `LogitEdits` takes them."""

    def __init__(self, sampling: SamplingParams, prompt: Iterable[int], stop_tokens: Iterable[int]):
        self.tokens = array("i")
        self.penalties = array("f")
        self.shifts = array("f")
        self._sampling = sampling
        self._entry_of: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._generated = 0
        self._banned = frozenset(stop_tokens if sampling.min_tokens else ())
        self._permanent = _lasts(sampling)
        if sampling.repetition_penalty != 1:
            for token in set(prompt):
                self.penalties[self._entry(token)] = sampling.repetition_penalty
        for token in (*sampling.logit_bias, *self._banned):
            self._update_shift(token)

    @classmethod
    def if_needed(
        cls, sampling: SamplingParams, prompt: Iterable[int], stop_tokens: Iterable[int]
    ) -> Penalties | None:
        needed = _lasts(sampling) or sampling.min_tokens
        return cls(sampling, prompt, stop_tokens) if needed else None

    @property
    def active(self) -> bool:
        return self._permanent or bool(self._banned)

    def advance(self, token: int) -> None:
        self._generated += 1
        if self._permanent:
            self._counts[token] = self._counts.get(token, 0) + 1
            self.penalties[self._entry(token)] = self._sampling.repetition_penalty
            self._update_shift(token)
        if self._generated == self._sampling.min_tokens:
            self.allow_stopping()

    def allow_stopping(self) -> bool:
        """Lift the ban of `min_tokens`, and say whether there was one."""
        banned, self._banned = self._banned, frozenset()
        for token in banned:
            self._update_shift(token)
        return bool(banned)

    def _entry(self, token: int) -> int:
        entry = self._entry_of.setdefault(token, len(self.tokens))
        if entry == len(self.tokens):
            self.tokens.append(token)
            self.penalties.append(1.0)
            self.shifts.append(0.0)
        return entry

    def _update_shift(self, token: int) -> None:
        sampling = self._sampling
        shift = sampling.logit_bias.get(token, 0.0)
        if count := self._counts.get(token):
            shift -= sampling.presence_penalty + sampling.frequency_penalty * count
        self.shifts[self._entry(token)] = -math.inf if token in self._banned else shift


def _lasts(sampling: SamplingParams) -> bool:
    return bool(
        sampling.logit_bias
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1
    )
