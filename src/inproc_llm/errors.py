"""The exceptions that the package raises."""

from __future__ import annotations

import difflib
import traceback
from collections.abc import Iterable
from typing import Any

_NOT_THE_USERS = (__package__, "IPython", "asyncio", "concurrent", "contextlib", "threading")


class LLMError(Exception):
    """Base of every error raised by this package."""

    def _render_traceback_(self) -> list[str]:
        """What IPython and Jupyter show: the user's own lines, and then the message."""
        frames = traceback.StackSummary.extract(
            (frame, line)
            for frame, line in traceback.walk_tb(self.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS
        )
        lines = [*frames.format(), f"{type(self).__name__}: {self}"]
        return [line.rstrip("\n") for line in (*lines, *getattr(self, "__notes__", ()))]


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


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InvalidRequestError:
    """An error for a misspelt name, which suggests the nearest known one."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
    return InvalidRequestError(f"Unknown {kind} {name!r}. {hint}")
