"""vLLM's offline engine."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any

import vllm

from ..inputs import SAMPLED, Prompted
from . import OnTokens


def _sampling(count: int, sampled: bool) -> Any:
    options = SAMPLED if sampled else {"temperature": 0}
    return vllm.SamplingParams(max_tokens=count, ignore_eos=True, **options)


class Vllm:
    def __init__(self, path: str) -> None:
        self._llm = vllm.LLM(path, dtype="bfloat16", max_model_len=4352, disable_log_stats=True)
        self.description = f"vLLM {vllm.__version__}, its defaults"

    def stream(self, request: Prompted, sampled: bool, on_tokens: OnTokens) -> None:
        engine, name, seen = self._llm.llm_engine, uuid.uuid4().hex, 0
        sampling = _sampling(request.output_tokens, sampled)
        engine.add_request(name, {"prompt_token_ids": request.prompt}, sampling)
        while engine.has_unfinished_requests():
            for result in engine.step():
                added = len(result.outputs[0].token_ids) - seen
                seen += added
                if added and on_tokens(added):
                    engine.abort_request([name])
                    return

    def batch(self, requests: Sequence[Prompted]) -> list[list[int]]:
        results = self._llm.generate(
            [{"prompt_token_ids": prompt} for prompt, _ in requests],
            [_sampling(count, sampled=False) for _, count in requests],
            use_tqdm=False,
        )
        return [list(result.outputs[0].token_ids) for result in results]
