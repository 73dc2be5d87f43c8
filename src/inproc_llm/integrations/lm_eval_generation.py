"""One of lm-eval's generation requests: its options for `generate`, and its answer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

# Importing `lm_eval.models` also lists lm-eval's own models, which it would skip once ours is.
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from ..errors import InvalidRequestError
from ..frontend.runtime import Runtime
from ..utils import checks

# transformers' names, which tasks use, with the values that ask for nothing.
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "n": 1, "length_penalty": 1}
_SET_ELSEWHERE = {
    "stop": "Use until.",
    "include_stop": "An answer ends before its stop.",
    "truncate_prompt_tokens": "Use the model's argument max_length.",
    "lora": "Use the model's argument lora.",
}


def end_of_thinking(tokenizer: Any, marker: str | int | None) -> str | int | None:
    """A special token is not in the decoded text, so it is looked for by its id."""
    if isinstance(marker, str) and not marker.isdecimal():
        return _special_tokens(tokenizer).get(marker, marker)
    if marker is None:
        return None
    return checks.integer("think_end_token", int(marker), 0, len(tokenizer) - 1)


def _special_tokens(tokenizer: Any) -> dict[str, int]:
    added = tokenizer.added_tokens_decoder
    return {token.content: token_id for token_id, token in added.items() if token.special}


class Generation:
    """A task's `generation_kwargs`, checked. The request's `place` gives it a seed of its own."""

    def __init__(
        self,
        runtime: Runtime,
        max_length: int,
        max_gen_toks: int,
        think_end: str | int | None,
        given: Mapping[str, Any],
        seed: int,
        place: int,
    ) -> None:
        self.given = given
        self._tokenizer, self._think_end = runtime.tokenizer, think_end
        set_ = {name: value for name, value in given.items() if value is not None}
        options = dict(normalize_gen_kwargs(set_, max_gen_toks))
        for name, neutral in _NEUTRAL.items():
            if (value := options.pop(name, neutral)) != neutral:
                raise InvalidRequestError(
                    f"{name}={value!r} is not supported: a request has one answer, with no beam "
                    "search. For more samples, give the task `repeats`."
                )
        for name in _SET_ELSEWHERE.keys() & options.keys():
            raise InvalidRequestError(
                f"{name} cannot be in generation_kwargs. {_SET_ELSEWHERE[name]}"
            )
        self._skip_special = options.pop("skip_special_tokens", True)
        self._until = [stop for stop in options.pop("until") if stop != ""]
        max_tokens = options.pop("max_gen_toks")
        self.prompt_tokens: int = max_length - max_tokens
        """The most that the prompt keeps."""
        if self.prompt_tokens < 1:
            raise InvalidRequestError(
                f"max_gen_toks is {max_tokens:,}, which leaves no room for a prompt in "
                f"max_length, {max_length:,}."
            )
        if "min_new_tokens" in options:
            options["min_tokens"] = options.pop("min_new_tokens")
        if options.pop("do_sample"):
            options.setdefault("temperature", runtime.info.sampling_defaults.get("temperature", 1))
            options["seed"] = checks.integer("seed", options.get("seed", seed), -math.inf) + place
        else:
            options["temperature"] = 0
        # Reasoning is full of stops such as "\n\n", so those are applied only to the answer.
        specials = self._tokenizer.all_special_tokens
        stops = [stop for stop in self._until if think_end is None or stop in specials]
        self.options: dict[str, Any] = {
            **options,
            "max_tokens": max_tokens,
            "truncate_prompt_tokens": self.prompt_tokens,
            "stop": stops,
            # A stop may be a special token.
            "skip_special_tokens": False,
        }
        runtime.parse_request(None, self.options, chat=False, will_run=False)

    def answer(self, token_ids: list[int]) -> str:
        """The text after any reasoning and before any stop, decoded as `HFLM` decodes it."""
        end = self._think_end
        if isinstance(end, int) and end in token_ids:
            token_ids = token_ids[len(token_ids) - token_ids[::-1].index(end) :]
        text = self._tokenizer.decode(token_ids, skip_special_tokens=self._skip_special)
        stops = [*self._until, self._tokenizer.eos_token or ""]
        if isinstance(end, int):
            text, end = text.lstrip(), None
        return str(postprocess_generated_text(text, stops, end))
