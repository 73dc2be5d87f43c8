"""What the text layer hands to the rest of the package for one request."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ..protocols import Guide, StopWatcher
from ..results import Message, ToolCall, ToolCallFragment
from .images.reader import Picture


@dataclass(slots=True)
class ParsedDelta:
    """What some tokens added to a sample's output."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    fragments: list[ToolCallFragment] = field(default_factory=list)


class OutputReader(Protocol):
    """Turns one sample's tokens into text, reasoning and calls. The deltas join to the result.

    It withholds what may become a stop string or a marker, and cuts the text at the stop string.
    """

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens so far were reasoning."""

    def feed(self, token_ids: Sequence[int]) -> ParsedDelta:
        """Read more tokens. The token that ended the sample goes to `finish` instead."""

    def finish(self, end_token: int | None) -> ParsedDelta:
        """Release what was withheld. `end_token` is None after a stop string or a length limit."""


class PlacedImage(NamedTuple):
    """An image, and its runs of placeholders among a prompt's ids."""

    picture: Picture
    spans: tuple[range, ...]


@dataclass(frozen=True)
class Prompt:
    """A request's token ids, with factories for each sample's reader, guide and stop watcher."""

    token_ids: list[int]
    new_reader: Callable[[], OutputReader]
    new_guide: Callable[[], Guide] | None = None
    new_stop_watcher: Callable[[], StopWatcher] | None = None
    end_token_ids: frozenset[int] = frozenset()
    """The model's end tokens and its output format's, which `ignore_eos` turns off."""
    parse: Callable[[str], Any] | None = None
    """Makes `.parsed` from a finished answer, or None if that is not valid. Never raises."""
    conversation: Callable[[Message], list[Message]] | None = None
    """The caller's messages, copied, with the given reply added. None outside chat."""
    images: tuple[PlacedImage, ...] = ()
