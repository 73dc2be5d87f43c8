"""Sorts the fields of a request into our options, those that change nothing, and refusals."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from ..hints import unknown_option
from ..utils import checks
from .errors import RefusalError

Json: TypeAlias = dict[str, Any]

# They steer a hosted service's storage, billing or speed, and never the reply.
_WITHOUT_EFFECT = frozenset(
    {
        *("user", "store", "metadata", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "storage_routing"),
    }
)
_STATELESS = "Nothing is stored here, so send the whole conversation as `input`."
_NOT_JSON = "JSON cannot carry it, so call the LLM itself."
# What we lack: the values that ask for nothing, and what to do instead.
_LACKING: dict[str, tuple[tuple[Any, ...], str]] = {
    "audio": ((), "Replies are text."),
    "modalities": ((["text"],), "Replies are text."),
    "verbosity": (("medium",), "Ask for the length in the prompt."),
    "web_search_options": ((), "Offer a function that searches."),
    "moderation": ((), "There is no moderation model."),
    "functions": (([],), "Use tools."),
    "function_call": (("none",), "Use tool_choice."),
    "suffix": (("",), "Write the model's own fill-in-the-middle tokens into the prompt."),
    "best_of": ((1,), "Ask for n samples with logprobs, and choose among them."),
    "dimensions": ((), "If the model was trained for that, cut the vectors and normalise them."),
    "previous_response_id": ((), _STATELESS),
    "conversation": ((), _STATELESS),
    "background": ((False,), "Run the call in a task."),
    "context_management": (([],), "Shorten `input`."),
    "truncation": (("disabled",), "Shorten `input`, or give truncate_prompt_tokens."),
    "reasoning.mode": (("standard",), "Use reasoning.effort."),
    "reasoning.context": (("auto",), "The model's template decides which reasoning is kept."),
    "text.verbosity": (("medium",), "Ask for the length in the prompt."),
    "hidden_states": ((), _NOT_JSON),
    "logits_processors": ((), _NOT_JSON),
    "prompt_logprobs": ((), "Use completions, with echo=True and logprobs."),
}


def given(name: str, value: Any) -> Json:
    """The fields of an object, without those that are null, which means unset."""
    if not isinstance(value, dict | None):
        raise checks.invalid(name, "an object", value)
    return {key: field for key, field in (value or {}).items() if field is not None}


def take_required(fields: Json, name: str) -> Any:
    if name not in fields:
        raise RefusalError(f"{name!r} is required.", code="missing_required_parameter", param=name)
    return fields.pop(name)


def take_flag(fields: Json, name: str) -> bool:
    return checks.flag(name, fields.pop(name, False))


def take_include_usage(fields: Json) -> bool:
    stream_options = given("stream_options", fields.pop("stream_options", None))
    include_usage = take_flag(stream_options, "include_usage")
    stream_options.pop("include_obfuscation", None)  # Padding against eavesdroppers on a network.
    refuse_rest("stream_options", stream_options)
    return include_usage


def to_options(fields: Mapping[str, Any], known: Collection[str]) -> Json:
    """The fields that an endpoint has not taken, as options. The LLM checks their values."""
    options = {}
    for name, value in fields.items():
        if name in _WITHOUT_EFFECT or _asks_for_nothing(name, value):
            continue
        if name not in known:
            message = str(unknown_option(name, known))
            raise RefusalError(message, code="unknown_parameter", param=name)
        options[name] = value
    return options


def refuse_rest(parent: str, fields: Mapping[str, Any]) -> None:
    """Refuse the fields of a nested object that have not been taken."""
    for name, value in fields.items():
        if not _asks_for_nothing(f"{parent}.{name}", value):
            raise unsupported(f"{parent}.{name}", "Leave it out.")


def unsupported(name: str, advice: str) -> RefusalError:
    message = f"{name!r} is not supported. {advice}"
    return RefusalError(message, code="unsupported_parameter", param=name)


def _asks_for_nothing(name: str, value: Any) -> bool:
    """Whether this is a field that we lack, at a neutral value. At any other, it is refused."""
    if name not in _LACKING:
        return False
    neutral, advice = _LACKING[name]
    if value not in neutral:
        raise unsupported(name, advice)
    return True


def one_or_many(name: str, value: Any) -> list[Any]:
    """The inputs in a field that takes text, token ids, or a list of either."""
    if not isinstance(value, str | list) or value == []:
        raise checks.invalid(name, "text, token ids, or a list of either", value)
    return value if isinstance(value, list) and isinstance(value[0], str | list) else [value]
