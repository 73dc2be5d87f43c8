"""This engine's speed, and the memory that it leaves behind."""

from __future__ import annotations

import random
from collections.abc import Sequence
from functools import partial

import torch

from ..engines.inproc import Inproc
from ..inputs import ModelSize, Prompted
from ..report import Figures
from . import speed
from .plan import Checks, Context
from .rates import QWEN_SAMPLING, PeakMemory, decode_rate, prefill_rate, used_bytes
from .rows import READ_ROW, SAMPLED_ROW, SECOND_BATCH_ROW, decode_row, prefill_row

# cuBLAS keeps a workspace for each thread and stream that it has served.
_MOST_BYTES_LEFT = 256 * 2**20
# That, with the CUDA context and the kernels' code.
_MOST_USED_AFTER_CLOSE = 2 * 2**30


class _OnDevice(Inproc):
    def __init__(self, context: Context) -> None:
        self._llm = context.load(context.model_folder, speculate=None)
        self.peak = PeakMemory()
        backend = self._llm.stats().backend
        if context.scale.on_card and backend != "cuda":
            context.warnings.append(f"The back end is {backend}.")

    def work_off(self, requests: Sequence[Prompted]) -> tuple[int, bool]:
        lengths = [len(output) for output in self.batch(requests)]
        assert lengths == [request.output_tokens for request in requests]
        return sum(lengths), True

    def own_checks(self, shrink: int) -> Checks:
        """What the peers are not asked. It follows the first batch."""
        llm, rng = self._llm, random.Random(1)

        def second_batch() -> Figures:
            # Backwards, so that the lengths are the same and no prompt is cached.
            requests = [Prompted(ids[::-1], count) for ids, count in speed.batch_requests(shrink)]
            return {SECOND_BATCH_ROW: speed.batch_rate(self, requests)[0]}

        def prefill(tokens: int) -> Figures:
            return {prefill_row(tokens): prefill_rate(llm, rng, tokens // shrink)}

        def decode(row: str, prompt_tokens: int, options: dict[str, float]) -> Figures:
            sizes = (1, prompt_tokens // shrink, max(128 // shrink, 4))
            return {row: max(decode_rate(llm, rng, *sizes, **options) for _ in range(2))}

        yield "second batch", second_batch
        yield "memory", self.peak.stop
        yield "sampled", partial(decode, SAMPLED_ROW, 32, QWEN_SAMPLING)
        yield "long context", partial(decode, decode_row(1, 16_000), 16_000, {})
        for tokens in (8192, 32_000):
            yield f"prefill of {tokens}", partial(prefill, tokens)

    def close(self) -> Figures:
        self._llm.close()
        left = torch.cuda.memory_reserved()
        assert left <= _MOST_BYTES_LEFT, f"torch still holds {left / 1e6:,.0f} MB of the card."
        used = used_bytes()
        assert used <= _MOST_USED_AFTER_CLOSE, f"{used / 1e6:,.0f} MB of the card are still in use."
        return {"device memory after close (MB)": left / 1e6}


def measure(context: Context) -> Checks:
    if engine := (yield from speed.measure(context, _OnDevice)):
        yield from engine.own_checks(context.scale.shrink)
        yield (
            "size",
            lambda: {READ_ROW: 2 * ModelSize.of(context.model_folder).read_per_token / 1e9},
        )
        yield "close", engine.close
