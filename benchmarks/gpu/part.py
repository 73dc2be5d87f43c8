"""A part's process. Each outcome is written at once, so that a later crash does not lose it."""

from __future__ import annotations

import importlib
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from ..report import Figures, progress
from .plan import CONTINUOUS, GENERATE, OURS, SCALES, Checks, Context

# Imported only when chosen: an engine's start-up must include no other's imports.
_PARTS = {
    "machine": "machine.describe",
    "checkpoints": "checkpoints.write_all",
    "kernels": "kernels.compare",
    "formats": "kernels.compare_formats",
    "times": "kernels.measure",
    "families": "features.families",
    "features": "features.features",
    "speculation": "speculation.check",
    "parity": "parity.compare",
    OURS: "ours.measure",
    "large": "large_models.measure",
    "options": "options.measure",
    "int4-lora": "int4_lora.measure",
    "draft-cost": "draft_cost.measure",
    GENERATE: "peers.measure_generate",
    CONTINUOUS: "peers.measure_continuous",
}


class _Collect(logging.Handler):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(self.format(record))


def run_checks(checks: Checks, warnings: list[str], results: Path) -> None:
    for name, check in checks:
        figures, error = _attempt(check)
        error = "\n".join(filter(None, [error, *warnings])) or None
        warnings.clear()
        if error:
            progress(f"FAILED {name}\n{error}")
        with results.open("a") as file:
            print(json.dumps([name, error, figures]), file=file)


def _attempt(check: Callable[[], Figures | None]) -> tuple[Figures, str | None]:
    try:
        return check() or {}, None
    except Exception:
        return {}, traceback.format_exc(limit=-4).rstrip()


def _serve(name: str, model: str, scale: str, folder: str, results: str, started: str) -> None:
    context = Context(SCALES[scale], Path(folder), model, float(started))
    logging.getLogger("inproc_llm").addHandler(_Collect(context.warnings))
    module, _, function = _PARTS[name].partition(".")
    part = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    run_checks(part(context), context.warnings, Path(results))


if __name__ == "__main__":
    _, failure = _attempt(lambda: _serve(*sys.argv[1:]))
    if failure:
        progress(failure)
    sys.stdout.flush()
    os._exit(bool(failure))  # An engine's threads must not keep the process alive.
