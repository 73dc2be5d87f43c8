"""transformers on the device, with its default settings. Its batches are cut off to save time."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from ..engines import OnTokens
from ..inputs import ModelSize, Prompted
from . import speed
from .plan import Checks, Context

_GENERATE_SECONDS, _CONTINUOUS_SECONDS = 10, 30


def _load(context: Context) -> Any:
    AutoTokenizer.from_pretrained(context.model_folder)  # Every engine's start includes it.
    model = AutoModelForCausalLM.from_pretrained(context.model_folder, dtype=torch.bfloat16)
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
    return model.to(context.scale.device)


class _Enough(Exception):
    pass


class _Steps:
    """A streamer. `generate` hands it the prompts first, and then each step's tokens."""

    def __init__(self, on_step: OnTokens) -> None:
        self._on_step = on_step
        self.count = -1

    def put(self, token_ids: torch.Tensor) -> None:
        self.count += 1
        if self.count and self._on_step(1):
            raise _Enough

    def end(self) -> None:
        pass


class _Generate:
    def __init__(self, context: Context) -> None:
        self._context, self._model = context, _load(context)

    def stream(self, request: Prompted, sampled: bool, on_tokens: OnTokens) -> None:
        self._padded([request], on_tokens)

    def work_off(self, requests: Sequence[Prompted]) -> tuple[int, bool]:
        """In as few padded waves as memory allows. Tokens past a request's end do not count."""
        deadline = time.monotonic() + _GENERATE_SECONDS * self._context.scale.patience
        waves, tokens = self._waves(requests), 0
        for first in range(waves):
            wave = requests[first::waves]
            steps = self._padded(wave, lambda _: time.monotonic() > deadline)
            tokens += sum(min(count, steps) for _, count in wave)
            if time.monotonic() > deadline:
                return tokens, False
        return tokens, True

    def _waves(self, requests: Sequence[Prompted]) -> int:
        if not self._context.scale.on_card:
            return 2
        longest = max(len(prompt) for prompt, _ in requests) + max(count for _, count in requests)
        cache = 2 * ModelSize.of(self._context.model_folder).kv_per_token * longest * len(requests)
        return math.ceil(cache / (0.6 * torch.cuda.mem_get_info()[0]))

    def _padded(self, requests: Sequence[Prompted], on_step: OnTokens) -> int:
        width, steps = max(len(prompt) for prompt, _ in requests), _Steps(on_step)
        rows = [[0] * (width - len(prompt)) + prompt for prompt, _ in requests]
        ids = torch.tensor(rows, device=self._model.device)
        with contextlib.suppress(_Enough):
            most = max(count for _, count in requests)
            self._model.generate(
                ids, attention_mask=(ids != 0).long(), max_new_tokens=most, streamer=steps
            )
        return steps.count


class _Continuous:
    def __init__(self, context: Context) -> None:
        self._patience = context.scale.patience
        # Left to itself it takes nearly all memory, which on the host is not its to take.
        sizes = {} if context.scale.on_card else {"num_blocks": 80, "max_batch_tokens": 512}
        self._open = contextlib.ExitStack()
        self._manager = self._open.enter_context(
            _load(context).continuous_batching_context_manager(
                GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0),
                continuous_batching_config=ContinuousBatchingConfig(**sizes),
            )
        )

    def stream(self, request: Prompted, sampled: bool, on_tokens: OnTokens) -> None:
        name, seen = self._add(request, streaming=True), 0
        while seen < request.output_tokens:
            if (result := self._poll()) is not None and result.request_id == name:
                added, seen = len(result.generated_tokens) - seen, len(result.generated_tokens)
                if added and on_tokens(added):
                    return self._manager.cancel_request(name)
        return None

    def work_off(self, requests: Sequence[Prompted]) -> tuple[int, bool]:
        """If it is cut off, it is credited with all the tokens, as if it had just finished."""
        deadline = time.monotonic() + _CONTINUOUS_SECONDS * self._patience
        unfinished = {self._add(request, streaming=False) for request in requests}
        while unfinished and time.monotonic() < deadline:
            if (result := self._poll()) is not None and result.is_finished():
                unfinished.discard(result.request_id)
        return sum(count for _, count in requests), not unfinished

    def _add(self, request: Prompted, streaming: bool) -> str:
        return self._manager.add_request(
            request.prompt,
            max_new_tokens=request.output_tokens,
            streaming=streaming,
            eos_token_id=-1,
        )

    def _poll(self) -> Any:
        result = self._manager.get_result(timeout=0.1)
        if result is None and not self._manager.is_running():
            raise RuntimeError("The continuous batching thread has stopped.")
        if result is not None and result.error is not None:
            raise RuntimeError(result.error)
        return result


def measure_generate(context: Context) -> Checks:
    yield from speed.measure(context, _Generate)


def measure_continuous(context: Context) -> Checks:
    yield from speed.measure(context, _Continuous)
