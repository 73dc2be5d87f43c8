"""OpenAI-style messages, checked and brought into one shape."""

from __future__ import annotations

import contextlib
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

from ..errors import InvalidRequestError
from ..results import Message
from ..utils import checks
from . import limits
from .formats.base import Thinking
from .formats.tool_results import with_labels

ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def copy_messages(messages: Any) -> list[Message]:
    """The caller's messages as dicts that share nothing with theirs."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if isinstance(messages, Mapping | bytes) or not hasattr(messages, "__iter__"):
        raise checks.invalid("messages", "a string or a list of messages", messages)
    listed = list(map(without_missing, checks.items("messages", messages, limits.MAX_MESSAGES)))
    most = limits.MAX_PROMPT_CHARACTERS
    copied: list[Message] = limits.plain_copy("messages", listed, most, with_labels)
    if not copied:
        raise InvalidRequestError("messages is empty: give at least one message.")
    for place, message in enumerate(copied):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise checks.invalid(f"messages[{place}]", "a dict with 'role' and 'content'", message)
    return copied


def without_missing(row: Any) -> Any:
    """A message or a document with None for each empty cell of the table that it came from."""
    if not isinstance(row, Mapping) and not (hasattr(row, "iloc") and row.ndim == 1):
        return row
    cleaned = {key: None if _is_missing(value) else value for key, value in row.items()}
    role = cleaned.get("role")
    # As None it would be an empty question, which the model would answer all the same.
    if role not in (None, "assistant", "tool") and _is_missing(row.get("content")):
        raise checks.invalid(f"The content of a {role} message", "a string", row["content"])
    return cleaned


def _is_missing(value: Any) -> bool:
    if isinstance(value, numbers.Real):
        return not isinstance(value, numbers.Rational) and math.isnan(value)
    return type(value).__name__ in ("NAType", "NaTType")


def normalize(messages: list[Message]) -> list[Message]:
    """Messages with string content, `reasoning_content`, and calls that results point to.

    Every call has an id and a dict of arguments. No key is None, and `tool_calls` is never empty.
    """
    normal = []
    unanswered: list[dict[str, Any]] = []
    for place, given in enumerate(messages):
        name = f"messages[{place}]"
        message = _with_text(name, given)
        if calls := message.pop("tool_calls", None):
            if message["role"] != "assistant":
                raise InvalidRequestError(f"{name} has tool_calls, so its role must be assistant.")
            message["tool_calls"] = [
                _call(f"{name}.tool_calls[{index}]", call, f"call_{place}_{index}")
                for index, call in enumerate(checks.items(f"{name}.tool_calls", calls))
            ]
            unanswered = list(message["tool_calls"])
        if message["role"] == "tool":
            _link_result(message, unanswered)
        normal.append(message)
    return normal


def split_reasoning(message: Message, markers: Thinking | None) -> bool:
    """Move a reasoning block that starts an assistant's text to its field. True if it is closed."""
    if markers is None or message["role"] != "assistant" or "reasoning_content" in message:
        return False
    content = message["content"].lstrip()
    if not content.startswith(markers.open):
        return False
    inside = content.removeprefix(markers.open).removeprefix(markers.label)
    reasoning, close, answer = inside.partition(markers.close)
    message["reasoning_content"] = reasoning.strip() if close else reasoning.lstrip()
    message["content"] = answer.lstrip("\n")
    return bool(close)


def with_reply(
    messages: list[Message], reply: Message, *, continued: bool, markers: Thinking | None
) -> list[Message]:
    """A copy of the conversation, with `reply` appended or joined to the last message."""
    copied: list[Message] = json.loads(json.dumps(messages))
    if not continued:
        return [*copied, reply]
    last = _with_text("The last message", copied.pop())
    split_reasoning(last, markers)
    joined = {**last, **reply, "role": last["role"]}
    for key in ("content", "reasoning_content"):
        if key in joined:
            joined[key] = last.get(key, "") + (reply.get(key) or "")
    return [*copied, joined]


def _with_text(name: str, given: Message) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    if message.keys() & {"audio", "images"}:
        raise InvalidRequestError(f"{name} holds images or audio, but only text is supported.")
    if "function_call" in message or message["role"] == "function":
        raise InvalidRequestError(
            f"{name} uses the old function-calling form. Use tool_calls and the role 'tool'."
        )
    if "content" not in given and message["role"] != "assistant":
        raise InvalidRequestError(f"{name} has no 'content'. Its keys are {list(given)}.")
    thoughts = [message.pop(key) for key in _REASONING_KEYS if key in message][:1]
    content = message.get("content", "")
    if message["role"] == "tool" and not _is_text(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        thoughts += [part.get("thinking") for part in content if _kind(part) == "thinking"]
        content = "\n".join(_part(name, part) for part in content if _kind(part) != "thinking")
    if not isinstance(content, str):
        raise checks.invalid(f"{name}.content", "a string or a list of text parts", content)
    if not all(isinstance(thought, str) for thought in thoughts):
        raise checks.invalid(f"The reasoning of {name}", "a string", thoughts[0])
    refusal = str(message.pop("refusal", ""))
    message["content"] = "\n".join(filter(None, (content, refusal)))
    if any(thoughts):
        message["reasoning_content"] = "\n".join(thoughts)
    return message


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _is_text(result: Any) -> bool:
    """Whether a tool's result is a string or content parts, as opposed to data."""
    if isinstance(result, list) and result:
        kinds = (*_TEXT_PARTS, "image", "image_url", "input_audio")
        return all(_kind(part) in kinds for part in result)
    return isinstance(result, str)


def _part(name: str, part: Any) -> str:
    if isinstance(part, str):
        return part
    if _kind(part) not in (*_TEXT_PARTS, None):
        raise InvalidRequestError(
            f"{name} has a part of type {_kind(part)!r}, but only text is supported."
        )
    text = part.get("text", part.get("refusal")) if isinstance(part, dict) else None
    if not isinstance(text, str):
        raise checks.invalid(f"Each part of {name}", "{'type': 'text', 'text': ...}", part)
    return text


def _call(name: str, call: Any, spare_id: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise checks.invalid(name, "{'id': ..., 'function': {'name': ..., 'arguments': ...}}", call)
    arguments = _arguments(name, function.get("arguments"))
    return {
        "id": str(call.get("id") or spare_id),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _arguments(name: str, given: Any) -> dict[str, Any]:
    """A call's arguments as the dict that templates need. One broken call must not end a chat."""
    value = given
    # Some frameworks encode the JSON text a second time.
    for _ in range(2):
        if isinstance(value, str):
            with contextlib.suppress(ValueError, RecursionError):
                value = limits.plain_copy(name, json.loads(value), limits.MAX_PROMPT_CHARACTERS)
    if isinstance(value, dict):
        return value
    empty = not (value.strip() if isinstance(value, str) else value) or _is_missing(value)
    return {} if empty else {"arguments": given}


def _link_result(result: Message, unanswered: list[dict[str, Any]]) -> None:
    """Give a result the id of its call: by id, else by name, else in order."""
    if "tool_call_id" in result:
        result["tool_call_id"] = str(result["tool_call_id"])
    for place, call in enumerate(unanswered):
        if "tool_call_id" in result:
            matches = call["id"] == result["tool_call_id"]
        else:
            matches = result.get("name") in (None, call["function"]["name"])
        if matches:
            result["tool_call_id"] = unanswered.pop(place)["id"]
            return
