"""Everything in a chat request that shapes its prompt, checked."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import InvalidRequestError
from ...results import Message
from ...utils import checks
from .. import limits
from ..formats.base import Thinking
from ..messages import normalize, split_reasoning, without_missing

# What the renderer sets itself, and the option to use instead.
_RESERVED = {
    "messages": "the first argument",
    "conversation": "the first argument",
    "add_generation_prompt": "continue_final_message",
    **{name: name for name in ("tools", "documents", "continue_final_message", "chat_template")},
}
LEAST_EFFORTS = ("none", "minimal")


@dataclass(frozen=True)
class ChatRequest:
    """The checked inputs of a chat prompt. They are copies, which share nothing with the caller."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    documents: list[dict[str, Any]]
    variables: dict[str, Any]
    thinking: bool | None
    reasoning_effort: str | None
    continues: bool
    """The reply goes on with the last of `messages`."""
    open_reasoning: str | None
    """Reasoning that the reply goes on with. Its message is not among `messages`."""
    typed_reasoning: str | None = None
    """What the last message has after an opening marker that the caller wrote in its text."""
    kept_tokens: int | None = None
    """How many of the prompt's last tokens will be used, if not all."""
    is_finished: bool = False
    """The conversation is only read, so no turn is opened after it."""
    image_marker: str | None = None
    """What the template writes for an image, if the messages have any."""


def read_request(
    messages: list[Message],
    tools: list[dict[str, Any]],
    given: Mapping[str, Any],
    markers: Thinking | None,
    *,
    has_efforts: bool,
    image_marker: str | None = None,
) -> ChatRequest:
    """`has_efforts` says whether the model has levels of reasoning effort."""
    normal = normalize(messages, keeps_parts=image_marker is not None)
    continues = checks.flag("continue_final_message", given.get("continue_final_message", False))
    typed = _after_opening(normal[-1], markers) if continues else None
    closed = [split_reasoning(message, markers) for message in normal][-1]
    last, open_reasoning = normal[-1], None
    if continues and (last["role"] == "tool" or "tool_calls" in last):
        raise InvalidRequestError(
            "continue_final_message needs text to continue, but the last message is a tool call "
            "or its result."
        )
    if continues and last["role"] == "assistant" and not last["content"] and not closed:
        if len(normal) == 1:
            raise InvalidRequestError("messages holds no text to reply to.")
        continues = False
        open_reasoning = normal.pop().get("reasoning_content")
    thinking = given.get("thinking")
    effort = given.get("reasoning_effort")
    thinking = None if thinking is None else checks.flag("thinking", thinking)
    effort = None if effort is None else limits.checked_text("reasoning_effort", effort, 100)
    if effort == "none" or (effort == "minimal" and not has_efforts and thinking is None):
        if thinking:
            raise InvalidRequestError("thinking=True and reasoning_effort='none' differ: give one.")
        thinking = False
    return ChatRequest(
        normal,
        tools,
        _documents(given.get("documents", ())),
        _variables(given.get("chat_template_kwargs", {})),
        thinking,
        effort,
        continues,
        open_reasoning,
        typed,
        image_marker=image_marker,
    )


def _after_opening(message: Message, markers: Thinking | None) -> str | None:
    if markers is None or message["role"] != "assistant" or "reasoning_content" in message:
        return None
    content: str = message["content"].lstrip()
    opening = markers.open + markers.label
    return content.removeprefix(opening) if content.startswith(opening) else None


def with_option(variables: dict[str, Any], name: str, value: Any, option: str) -> dict[str, Any]:
    """The variables with one that an option sets."""
    if variables.get(name, value) != value:
        raise InvalidRequestError(f"{option} and chat_template_kwargs[{name!r}] differ: give one.")
    return {**variables, name: value}


def documents_text(documents: list[dict[str, Any]]) -> str:
    """Documents for a system message, with every field that they have."""
    written = ["Use these documents where they help you answer."]
    for number, document in enumerate(documents, 1):
        fields = (
            f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            for key, value in document.items()
        )
        written.append("\n".join([f"Document {number}", *fields]))
    return "\n\n".join(written)


def _documents(value: Any) -> list[dict[str, Any]]:
    listed = checks.items("documents", value, limits.MAX_MESSAGES)
    documents = limits.plain_copy(
        "documents", list(map(without_missing, listed)), limits.MAX_PROMPT_CHARACTERS
    )
    for document in documents:
        if not isinstance(document, str | dict):
            raise checks.invalid("Each document", "a string or a dict", document)
    return [{"text": item} if isinstance(item, str) else item for item in documents]


def _variables(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise checks.invalid("chat_template_kwargs", "a dict with strings as keys", value)
    for name in value.keys() & _RESERVED.keys():
        raise InvalidRequestError(
            f"chat_template_kwargs cannot set {name!r}: use {_RESERVED[name]} instead."
        )
    variables: dict[str, Any] = limits.plain_copy(
        "chat_template_kwargs", value, limits.MAX_PROMPT_CHARACTERS
    )
    return variables
