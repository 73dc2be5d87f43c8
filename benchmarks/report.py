"""Takes turns between contenders, and prints the medians as Markdown with the hardware."""

from __future__ import annotations

import contextlib
import os
import platform
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

import psutil

Figures = Mapping[str, float]
"""What one run measured, by the name of the table's row."""


def cores() -> int:
    """The physical cores that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(psutil.cpu_count(logical=False) or 1, allowed or 1)


def hardware() -> str:
    processor, features = platform.processor() or platform.machine(), []
    with contextlib.suppress(OSError, KeyError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        info = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
        processor, flags = info["model name"], info["flags"].split()
        features = [flag for flag in ("avx2", "avx512_bf16", "amx_bf16") if flag in flags]
    memory = psutil.virtual_memory().total / 1e9
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    return (
        f"{', '.join([processor, *features])}; {cores()} cores; {memory:.0f} GB; "
        f"Python {platform.python_version()}, {versions}"
    )


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Results:
    """Figures by row and column. The first column is the one that the others are compared with."""

    def __init__(self, columns: Iterable[str]) -> None:
        self.columns = list(columns)
        self.rows: dict[str, dict[str, list[float]]] = {}

    def add(self, column: str, figures: Figures) -> None:
        for row, value in figures.items():
            self.rows.setdefault(row, {}).setdefault(column, []).append(value)
            progress(f"  {row}: {column} {number(value)}")

    def median(self, row: str, column: str) -> float:
        return statistics.median(self.rows[row][column])

    def interleave(
        self,
        runs: Mapping[str, Callable[[int], Figures]],
        repeats: int,
        budget: float = float("inf"),
    ) -> None:
        """Call each column's `run(repeat)` in turn, so that a noisy minute costs them all alike.

        A column stops repeating when another run would take it past `budget` seconds.
        """
        spent: Counter[str] = Counter()
        for repeat in range(repeats):
            # Alternating the order cancels a steady drift.
            for column in reversed(list(runs)) if repeat % 2 else runs:
                if repeat and spent[column] * (repeat + 1) / repeat > budget:
                    continue
                started = time.perf_counter()
                self.add(column, runs[column](repeat))
                spent[column] += time.perf_counter() - started  # type: ignore[assignment]

    def markdown(self, *, of_first: bool = False) -> str:
        """Ratios are the first column over each other one, or with `of_first` the reverse."""
        first = self.columns[0]
        rows = [
            [row, *(self._cell(row, column, of_first) for column in self.columns)]
            for row in self.rows
        ]
        ratio = f"this column over {first}" if of_first else f"{first} over this column"
        legend = f"Each cell: the median [of so many runs] (ratio of {ratio})."
        return f"{markdown_table(['', *self.columns], rows)}\n\n{legend}\n{hardware()}"

    def _cell(self, row: str, column: str, of_first: bool) -> str:
        values, first = self.rows[row], self.columns[0]
        if column not in values:
            return ""
        own = self.median(row, column)
        cell = f"{number(own)} [{len(values[column])}]"
        if column != first and first in values and own and (base := self.median(row, first)):
            cell += f" ({own / base if of_first else base / own:.2f}x)"
        return cell
