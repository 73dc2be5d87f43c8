"""Limits on what a request may hold, and a copy of users' data that enforces them."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import ContextLengthError, InvalidRequestError
from ..utils import checks
from ..utils.pillow import ImageCopy

MAX_PROMPT_CHARACTERS = 10_000_000
MAX_MESSAGES = 50_000
MAX_TOOLS = 1024
MAX_CONSTRAINT_CHARACTERS = 1_000_000
MAX_TEMPLATE_CHARACTERS = 1_000_000
MAX_CHOICES = 50_000
MAX_NESTING = 100
MAX_PROPERTIES = 5000
MAX_KEY_PATTERNS = 100
MAX_OPTIONAL_PARTS = 5000
MAX_SCHEMA_DEPTH = 500
MAX_SCHEMA_STEPS = 500_000
MAX_RULE_DEPTH = 1000
MAX_HARMONY_RUN = 20_000
MAX_IMAGES = 100
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 50_000_000
MAX_FETCH_SECONDS = 30
# Text up to this many tokens, or twice the context, is tokenized in full: `tokenize_chat` can then
# tell how far too long a conversation is.
TOKENS_ALWAYS_READ = 100_000

_SURROGATE = re.compile("[\ud800-\udfff]")
# What a value costs besides its text, so that millions of empty ones are refused too.
_CHARACTERS_PER_VALUE = 8
# Python refuses to print more than 4,300 digits.
_MOST_BITS = 14_000


def check_length(name: str, text: str, most: int) -> None:
    if len(text) > most:
        raise _too_large(name, most)


def checked_text(name: str, value: Any, most: int) -> str:
    if not isinstance(value, str):
        raise checks.invalid(name, "a string", value)
    check_length(name, value, most)
    if not value.isascii() and (found := _SURROGATE.search(value)):
        raise InvalidRequestError(
            f"{name} is not valid Unicode: it has the lone surrogate {found[0]!a} at position "
            f"{found.start():,}. Check how the text was decoded."
        )
    return str.__str__(value)


def plain_copy(name: str, value: Any, most: int, first: Callable[[Any], Any] | None = None) -> Any:
    """`value` rebuilt from JSON's types. Pydantic objects and dataclasses become dicts.

    `first` may replace a value of any other type before that.
    """
    room = most

    def copy(item: Any, depth: int) -> Any:
        nonlocal room
        room -= _CHARACTERS_PER_VALUE + (len(item) if isinstance(item, str) else 0)
        if room < 0:
            raise _too_large(name, most)
        if depth > MAX_NESTING:
            raise InvalidRequestError(
                f"{name} is nested deeper than the limit of {MAX_NESTING} levels, or holds itself."
            )
        if isinstance(item, str):
            return checked_text(name, item, most)
        if type(item) is int and item.bit_length() > _MOST_BITS:
            raise InvalidRequestError(f"{name} holds an integer that is too long to write out.")
        if item is None or type(item) in (bool, int, float):
            return item
        if isinstance(item, Mapping):
            return {copy(key, depth): copy(member, depth + 1) for key, member in item.items()}
        if isinstance(item, list | tuple):
            return [copy(member, depth + 1) for member in item]
        replaced = first(item) if first else item
        return copy(simpler(name, item) if replaced is item else replaced, depth + 1)

    try:
        return copy(value, 0)
    except TypeError as error:
        raise InvalidRequestError(f"{name} must have strings as keys: {error}.") from error


def simpler(name: str, item: Any) -> Any:
    """An object as a dict, a list or a plain value, whose members may be objects again."""
    if not isinstance(item, type):
        if isinstance(item, enum.Enum):
            return item.value
        if hasattr(item, "model_dump"):
            return item.model_dump(exclude_none=True)
        if dataclasses.is_dataclass(item):
            return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        if hasattr(item, "tolist"):
            return item.tolist()
    kind = "Image" if isinstance(item, ImageCopy) else type(item).__name__
    raise InvalidRequestError(
        f"{name} holds a value of type {kind}. Only text, numbers, lists and dicts are supported. "
        "An image goes in a message's content, as a part {'type': 'image', 'image': ...}."
    )


def _too_large(name: str, most: int) -> InvalidRequestError:
    kind = ContextLengthError if most == MAX_PROMPT_CHARACTERS else InvalidRequestError
    return kind(f"{name} is larger than the limit of {most:,} characters. Shorten it.")
