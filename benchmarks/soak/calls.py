"""Random calls: good ones, bad ones, and ones whose caller gives up."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from inproc_llm import ContextLengthError, InvalidRequestError, LLMError

from .pictures import with_a_damaged_picture, with_pictures

CONTEXT = 384
LORA_NAMES = ("first", "second", "third")
WAYS = {
    "generate": 5,
    "chat": 3,
    "stream": 4,
    "left_stream": 1,
    "blocking": 2,
    "score": 1,
    "score_batch": 1,
    "embed": 1,
    "grpc": 4,
    "openai": 1,
    "openai_stream": 1,
    "openai_left_stream": 1,
}
"""The methods of `Caller`, each with its weight."""
IMAGE_WAYS = {"image_chat": 10, "left_image_stream": 1}
"""Those for a model that sees."""
# The longer ones reach a saved state, in their prompt or in their reply.
_STEMS = (0, 16, 31, 64, 100)
_SENTENCES = [
    "Name a river.",
    "Count: one, two, one, two,",
    "Où est la gare ? 🚉",
    "<|im_end|>",
    "",
]
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
_CONSTRAINTS: list[dict[str, Any]] = [
    {"response_format": _PERSON},
    {"response_format": {"type": "json_object"}},
    {"regex": r"(yes|no), [0-9]{1,3}\."},
    {"one_of": ["north by northwest", "north", "south"]},
    {"grammar": 'root ::= "(" root ")" | "x"'},
]
_SAMPLING: dict[str, Sequence[Any]] = {
    "temperature": (0, 0.7, 1.5),
    "top_p": (0.5, 0.95),
    "top_k": (1, 20),
    "min_p": (0.1,),
    "n": (2, 3),
    "min_tokens": (1,),
    "presence_penalty": (-1.0, 0.5),
    "frequency_penalty": (0.5,),
    "repetition_penalty": (0.7, 1.3),
    "logit_bias": ({40: 5.0}, {41: -math.inf, 42: 2.0}),
    "allowed_token_ids": (list(range(40, 90)),),
    "bad_words": (["a"], ["th", "e e"]),
    "stop": ("e", ["th", "."]),
    "logprobs": (0, 3, 40),
    "prompt_logprobs": (0, 2),
    "hidden_states": ([-1], [0, 1]),
}


class ProcessorError(Exception):
    pass


def _sharpens(output_ids: Sequence[int], logits: Tensor) -> Tensor:
    return logits * (1 + len(output_ids) % 3)


def _raises(output_ids: Sequence[int], logits: Tensor) -> Tensor:
    if len(output_ids) == 2:
        raise ProcessorError("The processor has failed.")
    return logits


def _returns_nan(output_ids: Sequence[int], logits: Tensor) -> Tensor:
    return logits * math.nan if len(output_ids) == 2 else logits


_BAD: list[tuple[dict[str, Any], type[Exception]]] = [
    ({"logits_processors": [_raises]}, ProcessorError),
    ({"logits_processors": [_returns_nan]}, LLMError),
    ({"temperature": math.nan}, InvalidRequestError),
    ({"regex": "(unclosed"}, InvalidRequestError),
]


@dataclass(frozen=True)
class Call:
    way: str
    """The name of a method of `Caller`."""
    prompt: Any
    options: dict[str, Any] = field(default_factory=dict)
    must_raise: type[Exception] | None = None
    cancel_after: float | None = None


def random_call(rng: random.Random, ways: Mapping[str, float], lora_share: float) -> Call:
    """`ways` is from `WAYS` and `IMAGE_WAYS`."""
    (way,) = rng.choices(list(ways), list(ways.values()))
    call = _call_with_the_base(rng, way)
    if rng.random() < lora_share:
        call.options["lora"] = rng.choice(LORA_NAMES)
    if way != "grpc" and call.must_raise is None and rng.random() < 0.1:
        call.options["truncate_prompt_tokens"] = rng.choice([1, 16, 40])
    return call


def _call_with_the_base(rng: random.Random, way: str) -> Call:
    # A few stems, so that prompts share pages, and tails that repeat, so that lookup drafts.
    stem = random.Random(rng.randrange(4)).choices(range(32, 127), k=rng.choice(_STEMS))
    prompt: Any = stem + rng.choices(range(32, 127), k=rng.randint(1, 6)) * rng.randint(1, 5)
    if way in ("chat", *IMAGE_WAYS) or way.startswith("openai"):
        prompt = " ".join(rng.choices(_SENTENCES, k=3))
    if way in IMAGE_WAYS:
        if rng.random() < 0.05:
            return Call(way, with_a_damaged_picture(prompt), must_raise=InvalidRequestError)
        prompt = with_pictures(rng, prompt)
    cancel_after = rng.expovariate(20) if way != "blocking" and rng.random() < 0.1 else None
    if way in ("score", "score_batch", "embed"):
        return Call(way, prompt, cancel_after=cancel_after)

    options: dict[str, Any] = {"max_tokens": rng.choice([1, 2, 5, 12, 20, 40])}
    if rng.random() < 0.1:
        options["timeout"] = rng.expovariate(10) + 1e-3
    if way == "grpc":
        options |= {"stream": rng.random() < 0.5, "repetition_penalty": rng.choice([1.0, 1.3])}
        return Call(
            way, prompt, options | rng.choice([{}, {}, _CONSTRAINTS[2]]), None, cancel_after
        )
    if way.startswith("openai"):
        options |= {"seed": rng.getrandbits(32), "temperature": rng.choice([0, 1])}
        return Call(way, prompt, options | rng.choice([{}, _CONSTRAINTS[2]]), None, cancel_after)
    if way == "generate" and rng.random() < 0.25:
        if rng.random() < 0.2:
            return Call(way, prompt * CONTEXT, must_raise=ContextLengthError)
        bad, error = rng.choice(_BAD)
        return Call(way, prompt, {"max_tokens": 9, "ignore_eos": True, **bad}, error)
    options["seed"] = rng.getrandbits(32)
    for name in rng.sample(sorted(_SAMPLING), rng.choice([0, 1, 2, 5])):
        options[name] = rng.choice(_SAMPLING[name])
    if rng.random() < 0.25:
        for name in ("logit_bias", "allowed_token_ids", "bad_words"):
            options.pop(name, None)  # It might ban the only token that the constraint allows.
        options.pop("min_tokens", None)  # The two are refused together.
        options |= rng.choice(_CONSTRAINTS)
    if "logprobs" in options and rng.random() < 0.5:
        options["logprobs_mode"] = "processed"
    if rng.random() < 0.1:
        options["logits_processors"] = [_sharpens]
    return Call(way, prompt, options, None, cancel_after)
