"""What an output format consists of."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..grammar.lark import Lark
from ..schemas import Schema
from ..tools import NAME_CHARACTER
from .cursor import Cursor, Steps

NAME = re.compile(NAME_CHARACTER + "*")
Call = tuple[str, dict[str, Any]]


class CallSink(Protocol):
    """Receives tool calls as a `CallSyntax` parses them."""

    def begin(self, name: str) -> Schema:
        """Start a call and give its parameters. Raises MalformedError if it is not on offer."""

    def preview(self, arguments: str) -> None:
        """More of the arguments, as JSON text."""

    def commit(self, name: str, arguments: Any) -> None:
        """The call is complete."""


class CallSyntax(ABC):
    """One syntax for tool calls: its markers, its grammar, and how to write calls in it."""

    bare = False
    """Whether a reply that is nothing but JSON calls counts, with no marker around them."""

    @property
    @abstractmethod
    def opener(self) -> str:
        """The marker that calls start with."""

    @property
    @abstractmethod
    def markers(self) -> tuple[str, ...]:
        """Every literal that may be a token of its own."""

    @abstractmethod
    def rule(self, lark: Lark, tools: Mapping[str, Schema], *, parallel: bool) -> str:
        """A grammar for one call, or for several, from the opener on."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """Calls as the model writes them, for templates that cannot."""


class InlineCallSyntax(CallSyntax):
    """A syntax whose calls stand in the answer's text, as in every format but Harmony."""

    @abstractmethod
    def read(self, cursor: Cursor, calls: CallSink) -> Steps[None]:
        """Read from the opener to the end of what it opened, or raise MalformedError."""


@dataclass(frozen=True)
class Thinking:
    """The markers around reasoning. `label` follows the opening one."""

    open: str
    close: str
    label: str = ""


@dataclass(frozen=True)
class ChatFormat:
    """How a family of models writes reasoning and calls."""

    name: str
    calls: CallSyntax
    thinking: Thinking | None
    ends: tuple[str, ...] = ()
    """Tokens that end a turn, which a checkpoint's configuration does not always list."""
    signs: tuple[str, ...] = ()
    """A template that holds all of these has this format."""
    channels: bool = False
    """Whether the output is a series of Harmony messages, each on a named channel."""
