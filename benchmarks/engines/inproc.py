"""This project's engine, through its public calls."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from typing import Any

from inproc_llm import LLM

from ..inputs import SAMPLED, Prompted
from . import OnTokens


async def run_batch(llm: LLM, requests: Sequence[Prompted]) -> list[list[int]]:
    calls = (
        llm.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True)
        for prompt, count in requests
    )
    return [reply.token_ids for reply in await asyncio.gather(*calls)]


class Inproc:
    def __init__(self, path: str, dtype: Any = "bfloat16", **settings: Any) -> None:
        self._llm = LLM(path, device="cpu", dtype=dtype, speculate=None, **settings)
        kernels = os.environ.get("INPROC_LLM_CPU_ISA", "best")
        self.description = f"back end {self._llm.stats().backend}, {kernels} kernels, drafts off"

    @property
    def llm(self) -> LLM:
        return self._llm

    def weight_bytes(self) -> int:
        core = self._llm._runtime.engine._core
        assert core is not None
        return core.model.weights.nbytes

    def stream(self, request: Prompted, sampled: bool, on_tokens: OnTokens) -> None:
        options: dict[str, Any] = SAMPLED if sampled else {"temperature": 0}
        for delta in self._llm.sync.generate_stream(
            request.prompt, max_tokens=request.output_tokens, ignore_eos=True, **options
        ):
            if on_tokens(len(delta.token_ids)):
                break

    def batch(self, requests: Sequence[Prompted]) -> list[list[int]]:
        return asyncio.run(run_batch(self._llm, requests))
