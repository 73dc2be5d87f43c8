"""This engine's speed, and the memory that it leaves behind."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..engines.inproc import Inproc
from ..inputs import ModelSize, Prompted
from ..report import Figures
from . import speed
from .plan import Checks, Context
from .rows import READ_ROW

# cuBLAS keeps a workspace for each thread and stream that it has served.
_MOST_BYTES_LEFT = 256 * 2**20


class _OnDevice(Inproc):
    def __init__(self, context: Context) -> None:
        self._llm = context.load(context.model_folder, speculate=None)
        backend = self._llm.stats().backend
        if context.scale.on_card and backend != "cuda":
            context.warnings.append(f"The back end is {backend}.")

    def work_off(self, requests: Sequence[Prompted]) -> tuple[int, bool]:
        lengths = [len(output) for output in self.batch(requests)]
        assert lengths == [request.output_tokens for request in requests]
        return sum(lengths), True

    def close(self) -> Figures:
        self._llm.close()
        left = torch.cuda.memory_reserved()
        assert left <= _MOST_BYTES_LEFT, f"torch still holds {left / 1e6:,.0f} MB of the card."
        return {
            "peak device memory (MB)": torch.cuda.max_memory_reserved() / 1e6,
            "device memory after close (MB)": left / 1e6,
        }


def measure(context: Context) -> Checks:
    if engine := (yield from speed.measure(context, _OnDevice)):
        yield (
            "size",
            lambda: {READ_ROW: 2 * ModelSize.of(context.model_folder).read_per_token / 1e9},
        )
        yield "close", engine.close
