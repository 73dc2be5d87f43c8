"""transformers, in its two modes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from ..inputs import SAMPLED, Prompted
from . import OnTokens


def load(path: str, dtype: str = "bfloat16") -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(path, dtype=dtype)


def _load_endless(path: str, dtype: str) -> Any:
    AutoTokenizer.from_pretrained(path)  # Every engine's start includes its tokenizer.
    model = load(path, dtype)
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
    return model


class _Enough(Exception):
    pass


class ReportTokens:
    """A streamer that passes on how many tokens each step adds."""

    def __init__(self, on_tokens: OnTokens) -> None:
        self._on_tokens = on_tokens
        self._past_prompt = False

    def put(self, token_ids: torch.Tensor) -> None:
        if self._past_prompt and self._on_tokens(token_ids.numel()):
            raise _Enough
        self._past_prompt = True

    def end(self) -> None:
        pass


class Generate:
    def __init__(self, path: str, dtype: str = "bfloat16") -> None:
        self._model = _load_endless(path, dtype)
        self.description = f"`generate`, SDPA, {torch.get_num_threads()} threads, batch padded"

    def stream(self, request: Prompted, sampled: bool, on_tokens: OnTokens) -> None:
        with contextlib.suppress(_Enough):
            self._model.generate(
                torch.tensor([request.prompt]),
                max_new_tokens=request.output_tokens,
                streamer=ReportTokens(on_tokens),
                **({"do_sample": True, **SAMPLED} if sampled else {}),
            )

    def batch(self, requests: Sequence[Prompted]) -> list[list[int]]:
        width = max(len(prompt) for prompt, _ in requests)
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in requests])
        padding = torch.tensor([[width - len(prompt)] for prompt, _ in requests])
        rows = self._model.generate(
            ids,
            attention_mask=(torch.arange(width) >= padding).long(),
            max_new_tokens=max(count for _, count in requests),
        )[:, width:].tolist()
        return [row[:count] for row, (_, count) in zip(rows, requests, strict=True)]


class ContinuousBatching:
    def __init__(self, path: str, dtype: str = "bfloat16") -> None:
        self._model = _load_endless(path, dtype)
        self._open = contextlib.ExitStack()
        self._sampled: bool | None = None
        self._manager: Any = None
        self.description = "continuous batching, 512 tokens a step, one long-lived manager"

    def stream(self, request: Prompted, sampled: bool, on_tokens: OnTokens) -> None:
        manager = self._manager_for(sampled)
        name = manager.add_request(
            request.prompt, max_new_tokens=request.output_tokens, streaming=True, eos_token_id=-1
        )
        seen = 0
        while seen < request.output_tokens:
            result = self._next_result()
            if result.request_id != name:  # The last words of a cancelled request.
                continue
            added, seen = len(result.generated_tokens) - seen, len(result.generated_tokens)
            if added and on_tokens(added):
                manager.cancel_request(name)
                return

    def batch(self, requests: Sequence[Prompted]) -> list[list[int]]:
        manager = self._manager_for(sampled=False)
        names = [
            manager.add_request(prompt, max_new_tokens=count, eos_token_id=-1)
            for prompt, count in requests
        ]
        outputs: dict[str, list[int]] = {}
        while not outputs.keys() >= set(names):
            if (result := self._next_result()).is_finished():
                outputs[result.request_id] = result.generated_tokens
        return [outputs[name] for name in names]

    def _next_result(self) -> Any:
        while (result := self._manager.get_result(timeout=1)) is None:
            if not self._manager.is_running():
                raise RuntimeError("The continuous batching thread has stopped.")
        if result.error is not None:
            raise RuntimeError(result.error)
        return result

    def _manager_for(self, sampled: bool) -> Any:
        """A manager has one sampling mode. Each workload's first run, a warm-up, pays for it."""
        if sampled != self._sampled:
            self._open.close()
            sampling = {"do_sample": True, **SAMPLED} if sampled else {"do_sample": False}
            manager = self._model.continuous_batching_context_manager(
                GenerationConfig(eos_token_id=-1, pad_token_id=0, **sampling),
                # Left to itself, it takes most of the memory from the other engines.
                continuous_batching_config=ContinuousBatchingConfig(
                    num_blocks=80, max_batch_tokens=512
                ),
            )
            self._manager, self._sampled = self._open.enter_context(manager), sampled
        return self._manager
