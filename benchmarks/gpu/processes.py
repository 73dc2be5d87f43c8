"""Runs each part in a process of its own, so that a crash, a hang or a spoilt CUDA context ends
that part alone."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..report import cores, progress
from .plan import CheckResult, Part, Scale

_ROOT = Path(__file__).resolve().parents[2]
_LEAST_SECONDS = 10


def run_phases(
    phases: Sequence[Sequence[Part]], scale: Scale, folder: Path, seconds: float
) -> list[CheckResult]:
    """The first phase only finds the device, and nothing runs without that."""
    deadline = time.monotonic() + seconds
    outcomes: list[CheckResult] = []
    with ThreadPoolExecutor(cores()) as pool:
        for phase in phases:
            for own in pool.map(lambda part: run_part(part, scale, folder, deadline), phase):
                outcomes += own
            if phase is phases[0] and any(outcome.error for outcome in outcomes):
                break
    return outcomes


def run_part(part: Part, scale: Scale, folder: Path, deadline: float) -> list[CheckResult]:
    began = time.monotonic()
    limit = min(part.seconds * scale.patience, deadline - began)
    if limit < _LEAST_SECONDS:
        return [CheckResult(part, "its process", "There was no time left: raise --seconds.", {})]
    results = folder / f"{part}.jsonl"
    results.touch()
    arguments = [part.name, part.model, scale.name, folder, results, str(time.time())]
    try:
        status = subprocess.call(
            [sys.executable, "-m", f"{__package__}.part", *arguments],
            stdout=sys.stderr,
            cwd=_ROOT,
            env=_environment(part, scale, folder),
            timeout=limit,
        )
        fault = f"It ended with status {status}." if status else None
    except subprocess.TimeoutExpired:
        fault = f"It was stopped after {limit:.0f} s."
    progress(f"{part}: {time.monotonic() - began:.0f} s")
    outcomes = [CheckResult(part, *json.loads(line)) for line in results.read_text().splitlines()]
    return [*outcomes, CheckResult(part, "its process", fault, {})] if fault else outcomes


def _environment(part: Part, scale: Scale, folder: Path) -> dict[str, str]:
    paths = [str(_ROOT / "src"), str(_ROOT), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # A model's first process finds no kernel compiled, and its second finds all.
        "TRITON_CACHE_DIR": str(folder / f"triton-{part.model}"),
        **({} if scale.on_card else {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}),
    }
