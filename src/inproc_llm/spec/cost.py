"""Learns what a wider step costs."""

from __future__ import annotations

import math
from typing import NamedTuple


class _Curve(NamedTuple):
    """Flat while reading the weights takes the time, and linear from about `knee` rows on."""

    knee: float
    sharpness: int

    def at(self, rows: int) -> float:
        return math.pow(1 + (rows / self.knee) ** self.sharpness, 1 / self.sharpness)


# A dense model turns sharply; a mixture of experts reads more weights with each row.
_CURVES = [_Curve(2 ** (step / 2), sharpness) for step in range(-2, 22) for sharpness in (1, 2)]
_FIRST_GUESS = _Curve(8, 2)
_KEPT = 0.98
_FADE = 0.99
# Some steps are far off for reasons of their own: a recording, a page fault, a busy neighbour.
_WORST_MISS = 0.5


class StepCost:
    """Picks the curve that best predicts how time changes from each step to the next.

    Only neighbouring steps are compared, so a growing context or a busy machine does not mislead.
    """

    def __init__(self) -> None:
        self._curve = _FIRST_GUESS
        self._misses = [0.01 * abs(math.log(curve.knee / _FIRST_GUESS.knee)) for curve in _CURVES]
        self._unit_seconds: list[float] = []
        self._last = (0, 0.0)

    def relative(self, rows: int) -> float:
        return self._curve.at(rows)

    def seconds(self, rows: int) -> float:
        """From the median of the latest steps; 0 before the first."""
        recent = sorted(self._unit_seconds) or [0.0]
        return recent[(len(recent) - 1) // 2] * self.relative(rows)

    def fade(self) -> None:
        """Grow more hopeful, so that what seemed too slow to run is some day measured again."""
        self._unit_seconds = [seconds * _FADE for seconds in self._unit_seconds]

    def observe(self, rows: int, seconds: float) -> None:
        if seconds <= 0:
            return
        (last_rows, last_seconds), self._last = self._last, (rows, seconds)
        # Between steps of nearly the same size there is only noise to see.
        if last_rows and abs(rows - last_rows) > 0.1 * last_rows:
            change = seconds / last_seconds
            for index, curve in enumerate(_CURVES):
                miss = abs(math.log(curve.at(rows) / curve.at(last_rows) / change))
                self._misses[index] = self._misses[index] * _KEPT + min(miss, _WORST_MISS)
            self._curve = _CURVES[self._misses.index(min(self._misses))]
        self._unit_seconds = [*self._unit_seconds[-4:], seconds / self.relative(rows)]
