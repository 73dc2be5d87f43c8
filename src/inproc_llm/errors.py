"""The exceptions that the package raises."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any


class LLMError(Exception):
    """Base of every error raised by this package."""


class InvalidRequestError(LLMError, ValueError):
    """A prompt, option or setting cannot be used as given."""


class ContextLengthError(InvalidRequestError):
    """The prompt does not fit the model's context or the KV cache."""


class QueueFullError(LLMError):
    """More than `max_waiting` requests are queued."""


class ModelLoadError(LLMError):
    """The model's files are missing or damaged, or it does not fit in memory."""


class UnsupportedModelError(ModelLoadError):
    """The engine cannot run this kind of model correctly."""


class EngineClosedError(LLMError):
    """The engine was closed, or has failed."""


class EngineAsleepError(LLMError):
    """The engine is asleep; `wake()` it first."""


class ToolLoopError(LLMError):
    """The model still called tools after `max_rounds`. `.messages` is the conversation so far."""

    def __init__(self, message: str, messages: Iterable[dict[str, Any]] = ()) -> None:
        super().__init__(message)
        self.messages = list(messages)


# Options from other libraries or other calls, whose counterpart no spelling would suggest.
_OPTION_HINTS = {
    "stream": "To stream, call `chat_stream` or `generate_stream`.",
    "model": "An LLM has one model: leave it out.",
    "do_sample": "Give a temperature: 0 is greedy.",
    "num_return_sequences": "Did you mean 'n'?",
    **dict.fromkeys(
        ("progress", "return_exceptions", "checkpoint"),
        "It is an argument of `chat_batch` and `generate_batch`, for the whole batch.",
    ),
}


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InvalidRequestError:
    """An error for a misspelt name, which suggests the nearest known one."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
    if kind == "option":
        hint = _OPTION_HINTS.get(str(name), hint)
    return InvalidRequestError(f"Unknown {kind} {name!r}. {hint}")
