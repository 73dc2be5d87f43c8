"""The check's report, as Markdown."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ..report import markdown_table, number
from ..workloads import DECODE_ROW
from .plan import CONTINUOUS, GENERATE, OURS, TARGET_MODEL, CheckResult
from .rows import (
    BANDWIDTH_ROW,
    BATCH_ROW,
    BATCH_SIZES,
    COLD_START_ROW,
    CUT_BATCH_ROW,
    DFLASH,
    EAGLE3,
    PEAK_ROW,
    READ_ROW,
    SAMPLED_ROW,
    SECOND_BATCH_ROW,
    START_ROW,
    adapter_row,
    decode_row,
    draft_cost_row,
    option_row,
    prefill_row,
)

Table = dict[str, dict[str, float]]
"""Figures by row and engine."""
_ENGINES = (OURS, GENERATE, CONTINUOUS)
_SHARE_ROW = "weights' share of copy bandwidth at one request (%)"


def summarize(outcomes: Sequence[CheckResult]) -> str:
    tables: dict[str, Table] = defaultdict(lambda: defaultdict(dict))
    for part, _, _, figures in outcomes:
        for row, value in figures.items():
            tables[part.model][row][part.name if part.name in _ENGINES else OURS] = value
    general = tables.pop("", {})
    sections = [f"# GPU check\n\n{outcomes[0].check}", *_verdicts(outcomes)]
    for model, table in tables.items():
        ours = _column(table, OURS) | _column(general, OURS)
        if {DECODE_ROW, READ_ROW, BANDWIDTH_ROW} <= ours.keys():
            table[_SHARE_ROW][OURS] = 100 * ours[DECODE_ROW] * ours[READ_ROW] / ours[BANDWIDTH_ROW]
        sections += [f"## {model}", _table(table, _ENGINES)]
    for model in filter(tables.__contains__, _TARGETS):
        sections += [f"## Targets for {model} on an H100", _targets(model, tables[model])]
    if general:
        sections += ["## The device and the kernels", _table(general, [OURS])]
    return "\n\n".join(sections)


def _column(table: Table, engine: str) -> dict[str, float]:
    return {row: cells[engine] for row, cells in table.items() if engine in cells}


def _table(table: Table, engines: Sequence[str]) -> str:
    rows = (
        [row, *(number(cells[name]) if name in cells else "" for name in engines)]
        for row, cells in table.items()
    )
    return markdown_table(["", *engines], rows)


def _verdicts(outcomes: Sequence[CheckResult]) -> Iterator[str]:
    counts: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for outcome in outcomes:
        counts[str(outcome.part)][bool(outcome.error)] += 1
    rows = ([part, *map(str, pair)] for part, pair in counts.items())
    yield markdown_table(["Part", "Passed", "Failed"], rows)
    for part, check, error, _ in outcomes:
        if error:
            yield f"FAILED {part}: {check}\n\n```text\n{error}\n```"


def _targets(model: str, table: Table) -> str:
    ours, peer = _column(table, OURS), _column(table, CONTINUOUS)
    # A peer that was cut off is slower than its figure, so the ratio is then a lower bound.
    if BATCH_ROW in ours and (rate := peer.get(BATCH_ROW, peer.get(CUT_BATCH_ROW))):
        ours[_RATIO_ROW] = ours[BATCH_ROW] / rate
    return markdown_table(["", "Target", "Measured", ""], _judge(_TARGETS[model], ours))


_RATIO_ROW = "batch, as a multiple of continuous batching"
_TARGETS: dict[str, dict[str, tuple[str, int]]] = {
    TARGET_MODEL: {
        SAMPLED_ROW: ("at least", 300),
        BATCH_ROW: ("at least", 10_700),
        SECOND_BATCH_ROW: ("at least", 10_700),
        PEAK_ROW: ("at most", 40),
        _RATIO_ROW: ("at least", 2),
        prefill_row(8192): ("at least", 53_000),
        START_ROW: ("at most", 10),
        COLD_START_ROW: ("at most", 15),
        adapter_row(1): ("at least", 85),
        adapter_row(32): ("at least", 80),
        **{draft_cost_row(head): ("at most", 140) for head in (EAGLE3, DFLASH)},
        **{
            option_row(option, count): ("at least", share)
            for option, share in (("logprobs", 95), ("a penalty", 95), ("a JSON schema", 85))
            for count in BATCH_SIZES
        },
    },
    "Qwen3-30B-A3B": {prefill_row(4096): ("at least", 48_000)},
    "gpt-oss-20b": {decode_row(1, 32): ("at least", 320)},
    "Qwen3.5-9B": {prefill_row(4096): ("at least", 30_000)},
}


def _judge(
    targets: Mapping[str, tuple[str, int]], ours: Mapping[str, float]
) -> Iterator[list[str]]:
    for row, (side, bound) in targets.items():
        if (value := ours.get(row)) is None:
            yield [row, f"{side} {bound:,}", "", "not measured"]
        else:
            met = value >= bound if side == "at least" else value <= bound
            yield [row, f"{side} {bound:,}", number(value), "met" if met else "MISSED"]
