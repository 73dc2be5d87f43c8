"""What the check runs on."""

from __future__ import annotations

import time
from collections.abc import Callable
from importlib import metadata

import torch

from ..report import Figures, hardware
from .plan import Checks, Context
from .rows import BANDWIDTH_ROW


def describe(context: Context) -> Checks:
    on_card = context.scale.on_card

    def measure() -> Figures:
        if on_card and not torch.cuda.is_available():
            raise RuntimeError("torch sees no GPU. --dry-run tries the check on the CPU.")
        source = torch.ones(2**28 // context.scale.shrink, device=context.scale.device)
        target = torch.empty_like(source)
        return {BANDWIDTH_ROW: 2 * source.nbytes / best_seconds(lambda: target.copy_(source)) / 1e9}

    card = torch.cuda.get_device_name() if on_card and torch.cuda.is_available() else "No GPU"
    triton = next((each.version for each in metadata.distributions(name="triton")), "missing")
    yield f"{card}; {hardware()}, Triton {triton}", measure


def best_seconds(work: Callable[[], object], repeats: int = 10) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)
