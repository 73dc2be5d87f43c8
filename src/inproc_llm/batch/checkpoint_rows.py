"""The key that identifies a batch row, and the conversion of its reply to and from JSON."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from ..chat.prompt import Prompt
from ..errors import InvalidRequestError
from ..frontend.runtime import ParsedRequest, Runtime
from ..options import SamplingParams
from ..results import Choice, FinishReason, Logprob, Reply, Timing, ToolCall, Usage

_UNSTORABLE = ("hidden_states", "logits_processors")
_SAMPLING = {field.name: field for field in dataclasses.fields(SamplingParams)}
_DEFAULTS = SamplingParams()
# Other spellings of sampling options, and options that act through the prompt's ids alone.
_KNOWN_ELSEWHERE = {"max_completion_tokens", "top_logprobs", "documents", "chat_template_kwargs"}


def check_storable(sampling: SamplingParams) -> None:
    for name in _UNSTORABLE:
        if getattr(sampling, name):
            raise InvalidRequestError(
                f"{name} cannot be stored or compared, so it does not go with a checkpoint. "
                "Drop one of the two."
            )


def row_key(runtime: Runtime, row: int, parsed: ParsedRequest, prompt: Prompt) -> str:
    """A hash of everything that decides a row's reply."""
    check_storable(parsed.sampling)
    # Defaults are left out, so that a release with a new option keeps the old keys.
    options = {
        name: value
        for name in _SAMPLING
        if (value := getattr(parsed.sampling, name)) != getattr(_DEFAULTS, name)
        and name != "timeout"
    }
    # These may come from a set, whose order differs from one process to the next.
    for name in options.keys() & {"stop", "stop_token_ids", "logit_bias"}:
        value = options[name]
        options[name] = sorted(value.items() if isinstance(value, Mapping) else value)
    for name in parsed.given.keys() - _SAMPLING.keys() - _KNOWN_ELSEWHERE:
        options[name] = parsed.given[name]
    facts = [
        row,
        runtime.engine.weights_id,
        runtime.engine.sizes.max_context,
        runtime.chat_processor.format_name if parsed.chat else None,
        sorted(prompt.end_token_ids),
        prompt.token_ids,
        [[name, options[name]] for name in sorted(options)],
    ]
    text = json.dumps(facts, default=_comparable)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _comparable(value: Any) -> Any:
    """A JSON stand-in for an option's value, which is the same in every process."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Iterable):
        return list(value)
    if callable(value):  # A tool's schema is in the prompt.
        return getattr(value, "__name__", type(value).__name__)
    return str(value)


def to_record(reply: Reply) -> dict[str, Any]:
    """A reply as JSON, without the prompt, the messages and `.parsed`, which `restore` rebuilds."""
    return {
        "choices": [
            {
                "text": choice.text,
                "reasoning": choice.reasoning,
                "tool_calls": [dataclasses.asdict(call) for call in choice.tool_calls],
                "finish_reason": choice.finish_reason,
                "matched_stop": choice.matched_stop,
                "token_ids": choice.token_ids,
                "logprobs": _pack(choice.logprobs),
            }
            for choice in reply.choices
        ],
        "prompt_logprobs": _pack(reply.prompt_logprobs),
        "usage": dataclasses.asdict(reply.usage),
        "timing": dataclasses.asdict(reply.timing),
    }


def restore(record: Mapping[str, Any], prompt: Prompt, model_name: str) -> Reply | None:
    """Rebuild a reply from its record and its prompt. None if the record is damaged."""
    try:
        choices = [_choice(stored, prompt) for stored in record["choices"]]
        message = choices[0].message
        return Reply(
            choices=choices,
            usage=Usage(**record["usage"]),
            prompt_token_ids=prompt.token_ids,
            timing=Timing(**record["timing"]),
            model=model_name,
            prompt_logprobs=_unpack(record["prompt_logprobs"]),
            messages=prompt.conversation(message) if prompt.conversation else None,
        )
    except (LookupError, TypeError, ValueError):
        return None


def _choice(stored: Mapping[str, Any], prompt: Prompt) -> Choice:
    text, reason, token_ids = stored["text"], stored["finish_reason"], stored["token_ids"]
    are_ids = isinstance(token_ids, list) and all(type(token) is int for token in token_ids)
    if not (isinstance(text, str) and are_ids):
        raise TypeError("not a choice")
    if reason not in get_args(FinishReason):
        raise ValueError("not a finish reason")
    return Choice(
        text=text,
        token_ids=token_ids,
        finish_reason=reason,
        matched_stop=stored["matched_stop"],
        reasoning=stored["reasoning"],
        tool_calls=[ToolCall(**call) for call in stored["tool_calls"]],
        parsed=prompt.parse(text) if prompt.parse is not None and reason == "stop" else None,
        logprobs=_unpack(stored["logprobs"]),
    )


def _pack(entries: Iterable[Logprob | None] | None) -> list[Any] | None:
    if entries is None:
        return None
    return [
        entry and [entry.token_id, entry.token, entry.logprob, _pack(entry.top)]
        for entry in entries
    ]


def _unpack(entries: list[Any] | None) -> Any:
    if entries is None:
        return None
    return [entry and Logprob(entry[0], entry[1], entry[2], _unpack(entry[3])) for entry in entries]
