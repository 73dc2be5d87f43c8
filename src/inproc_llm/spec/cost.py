"""Learns what a wider step costs."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..engine.runner.speculator import Speculator


class _Curve(NamedTuple):
    """Flat while reading the weights takes the time, and linear from about `knee` rows on."""

    knee: float
    sharpness: int

    def at(self, rows: float) -> float:
        return math.pow(1 + (rows / self.knee) ** self.sharpness, 1 / self.sharpness)


# A dense model turns sharply; a mixture of experts reads more weights with each row.
_CURVES = [_Curve(2 ** (step / 2), sharpness) for step in range(-2, 22) for sharpness in (1, 2)]
_FIRST_GUESS = _Curve(8, 2)
_SHARES = [2 ** (step / 3) for step in range(-18, 2)]
_KEPT = 0.98
# Some steps are far off for reasons of their own: a recording, a page fault, a busy neighbour.
_WORST_MISS = 0.5


Passes = tuple[tuple[int, int], ...]
"""The speculator's forward passes in a step: how many there were, of how many rows."""


def passes_of(speculator: Speculator, followed: int, seqs: int, length: int) -> Passes:
    """What it takes to keep the cache whole over `followed` rows, and draft `length` for `seqs`."""
    if speculator.block_size:
        return ((1, seqs * speculator.block_size),) if length else ()
    # A head's cache costs the same in every step, so it counts as a part of the target's pass.
    passes = [(length, seqs)] if speculator.aux_layers else [(1, followed), (length, 2 * seqs)]
    return tuple((count, rows) for count, rows in passes if count and rows)


class StepCost:
    """Picks the curve that best predicts how time changes from each step to the next.

    Only neighbouring steps are compared, so a growing context or a busy machine does not mislead.
    In the same way it picks `draft_share`: what a speculator's pass costs, as a share of the
    target's pass on as many rows. The two run in one step, and cannot be timed apart.
    """

    def __init__(self, draft_share: float = 1.0) -> None:
        self.draft_share = draft_share
        self._curve = _FIRST_GUESS
        self._curve_misses = [0.01 * abs(math.log(c.knee / _FIRST_GUESS.knee)) for c in _CURVES]
        self._share_misses = [0.1 * abs(math.log(share / draft_share)) for share in _SHARES]
        self._last: tuple[int, Passes, float] | None = None

    def relative(self, rows: float, passes: Passes = ()) -> float:
        return _cost(self._curve, self.draft_share, rows, passes)

    def observe(self, rows: int, seconds: float, passes: Passes = ()) -> None:
        if seconds <= 0:
            return
        last, self._last = self._last, (rows, passes, seconds)
        if last is None:
            return
        last_rows, last_passes, last_seconds = last

        def best(misses: list[float], models: list[tuple[_Curve, float]]) -> int:
            for index, model in enumerate(models):
                predicted = _cost(*model, rows, passes) / _cost(*model, last_rows, last_passes)
                miss = abs(math.log(predicted * last_seconds / seconds))
                misses[index] = misses[index] * _KEPT + min(miss, _WORST_MISS)
            return misses.index(min(misses))

        # Between steps of nearly the same size there is only noise to see.
        if abs(rows - last_rows) > 0.1 * last_rows:
            models = [(curve, self.draft_share) for curve in _CURVES]
            self._curve = _CURVES[best(self._curve_misses, models)]
        if sum(count for count, _ in passes) != sum(count for count, _ in last_passes):
            models = [(self._curve, share) for share in _SHARES]
            self.draft_share = _SHARES[best(self._share_misses, models)]


def _cost(curve: _Curve, draft_share: float, rows: float, passes: Passes) -> float:
    cost = curve.at(rows)
    for count, pass_rows in passes:
        cost += draft_share * count * curve.at(pass_rows)
    return cost
