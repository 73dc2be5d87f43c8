"""This engine's rates of decoding and of reading prompts, and the card's peak memory."""

from __future__ import annotations

import asyncio
import itertools
import random
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from inproc_llm import LLM

from ..inputs import random_request
from ..report import Figures
from .rows import PEAK_ROW

QWEN_SAMPLING: dict[str, Any] = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
_POLL_SECONDS = 0.05


def prefill_rate(llm: LLM, rng: random.Random, tokens: int) -> float:
    """The better of two fresh prompts."""
    replies = (
        llm.sync.generate(random_request(rng, tokens, 1).prompt, max_tokens=1) for _ in range(2)
    )
    return tokens / min(reply.timing.first_token for reply in replies)


def decode_rate(
    llm: LLM,
    rng: random.Random,
    count: int,
    prompt_tokens: int,
    length: int,
    each: Sequence[Mapping[str, Any]] = ({},),
    **options: Any,
) -> float:
    """By the request that decoded fastest, which shared the fewest steps with others' prompts.

    The requests take turns at the further options in `each`.
    """
    given = {"max_tokens": length, "temperature": 0, "ignore_eos": True, **options}

    async def run() -> float:
        prompts = (random_request(rng, prompt_tokens, length).prompt for _ in range(count))
        calls = (llm.generate(x, **given, **own) for x, own in zip(prompts, itertools.cycle(each)))
        replies = await asyncio.gather(*calls)
        return min(reply.timing.total - reply.timing.first_token for reply in replies)

    return count * (length - 1) / asyncio.run(run())


def used_bytes() -> int:
    """Asked of the driver, because torch does not count the memory that the cache maps."""
    if not torch.cuda.is_available():
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free


class PeakMemory:
    def __init__(self) -> None:
        self._most, self._done = 0, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while not self._done.wait(_POLL_SECONDS):
            self._most = max(self._most, used_bytes())

    def stop(self) -> Figures:
        self._done.set()
        self._thread.join()
        return {PEAK_ROW: max(self._most, used_bytes()) / 1e9}
