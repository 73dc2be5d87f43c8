"""The workloads that every engine runs on the device. The first is its process's start."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

from ..inputs import Prompted, random_request
from ..report import Figures
from ..workloads import Workloads
from .plan import Context
from .rows import BATCH_ROW, CUT_BATCH_ROW, START_ROW

_DECODE_SECONDS = 1.0


def batch_requests(shrink: int) -> list[Prompted]:
    """256 requests of 100 to 1,024 tokens in, and as many out."""
    rng = random.Random(0)
    return [
        random_request(rng, rng.randint(100, 1024) // shrink, rng.randint(100, 1024) // shrink)
        for _ in range(256 // shrink)
    ]


def measure(
    context: Context, load: Callable[[Context], Any]
) -> Generator[tuple[str, Callable[[], Figures]], None, Any]:
    """Returns the engine, if it loaded. It has `stream`, and `work_off` for a batch."""
    loaded: list[Workloads] = []

    def start() -> Figures:
        workloads = Workloads(load(context), random.Random(0), _DECODE_SECONDS, shrink=1)
        workloads.first_token()
        loaded.append(workloads)
        return {START_ROW: time.time() - context.started}

    yield "start", start
    if not loaded:
        return None
    [workloads] = loaded
    yield "single", partial(_best_of_three, workloads.single)
    yield "prefill", partial(_best_of_three, workloads.prefill)
    yield "busy", workloads.busy
    yield "batch", partial(_batch, workloads.engine, batch_requests(context.scale.shrink))
    return workloads.engine


def _best_of_three(workload: Callable[[], Figures]) -> Figures:
    """The first run of a size makes its graphs."""
    runs = [workload() for _ in range(3)]
    return {row: max(run[row] for run in runs) for row in runs[0]}


def _batch(engine: Any, requests: Sequence[Prompted]) -> Figures:
    rate, finished = batch_rate(engine, requests)
    return {BATCH_ROW if finished else CUT_BATCH_ROW: rate}


def batch_rate(engine: Any, requests: Sequence[Prompted]) -> tuple[float, bool]:
    started = time.perf_counter()
    tokens, finished = engine.work_off(requests)
    return tokens / (time.perf_counter() - started), finished
