"""What each option costs a decoding step, at one request and at a full batch."""

from __future__ import annotations

import asyncio
import importlib.util
import random
from functools import partial
from typing import Any

from inproc_llm import LLM

from ..inputs import random_request
from ..report import Figures
from .plan import Checks, Context
from .rates import QWEN_SAMPLING
from .rows import BATCH_SIZES, option_row

_SAMPLING = {**QWEN_SAMPLING, "ignore_eos": True}
# A random model goes on writing this for as long as it is let, in and out of strings.
_ITEM = {
    "type": "object",
    "properties": {"a": {"type": "string", "maxLength": 12}},
    "required": ["a"],
}
_SCHEMA = {"type": "array", "items": {**_ITEM, "additionalProperties": False}, "minItems": 200}
_OPTIONS: dict[str, dict[str, Any]] = {
    "logprobs": {"logprobs": 0},
    "20 processed logprobs": {"logprobs": 20, "logprobs_mode": "processed"},
    "a penalty": {"presence_penalty": 0.5, "repetition_penalty": 1.05},
    "allowed_token_ids": {"allowed_token_ids": list(range(1000))},
    "bad_words": {"bad_words": ["the", "never mind"]},
    "a JSON schema": {"response_format": _SCHEMA},
    "tools": {"tools": [{"name": "note", "parameters": _ITEM}]},
}
_NEED_LLGUIDANCE = ("a JSON schema", "tools")


async def _seconds_a_step(llm: LLM, count: int, shrink: int, options: dict[str, Any]) -> float:
    """Of the request that decoded fastest, which shared the fewest steps with others' prompts."""
    rng, length = random.Random(0), max(160 // shrink, 8)
    given = {"max_tokens": length, **_SAMPLING, **options}

    def call() -> Any:
        prompt = random_request(rng, 128 // shrink, 0).prompt
        if "tools" in options:
            return llm.chat(llm.tokenizer.decode(prompt), **given)
        return llm.generate(prompt, **given)

    replies = await asyncio.gather(*(call() for _ in range(count)))
    timing = min((reply.timing for reply in replies), key=lambda own: own.total - own.first_token)
    return float((timing.total - timing.first_token) / (length - 1))


def measure(context: Context) -> Checks:
    shrink, plain = context.scale.shrink, {}
    template = "{{ messages[-1].content }}{# tools #}"
    llm = context.load(context.model_folder, speculate=None, chat_template=template)

    def best_of_two(count: int, options: dict[str, Any]) -> float:
        """The first run of a size makes its graphs."""
        runs = range(2 if context.scale.on_card else 1)
        size = max(count // shrink, 1)
        return min(asyncio.run(_seconds_a_step(llm, size, shrink, options)) for _ in runs)

    def measure_plain(count: int) -> Figures:
        plain[count] = best_of_two(count, {})
        return {f"a plain step, {count} at once (ms)": 1000 * plain[count]}

    def measure_option(name: str, count: int) -> Figures:
        return {option_row(name, count): 100 * plain[count] / best_of_two(count, _OPTIONS[name])}

    for count in BATCH_SIZES:
        yield f"plain, {count}", partial(measure_plain, count)
        for name in _OPTIONS:
            if name not in _NEED_LLGUIDANCE or importlib.util.find_spec("llguidance"):
                yield f"{name}, {count}", partial(measure_option, name, count)
    llm.close()
