"""The `input` of `/v1/responses`, as chat messages."""

from __future__ import annotations

from typing import Any

from ..results import Message
from ..utils import checks
from .errors import RefusalError
from .fields import Json, given


def to_messages(instructions: Any, items: Any) -> list[Message]:
    """Reasoning, text and calls that follow each other are one turn of the assistant's."""
    if not isinstance(instructions, str | None):
        raise checks.invalid("instructions", "a string", instructions)
    messages: list[Message] = []
    if instructions:
        messages.append({"role": "system", "content": instructions})
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for place, item in enumerate(checks.items("input", items)):
        _add(messages, f"input[{place}]", given(f"input[{place}]", item))
    return messages


def _add(messages: list[Message], name: str, item: Json) -> None:
    kind = item.get("type", "message")
    if kind == "message":
        role, content = _field(name, item, "role"), _field(name, item, "content")
        if role == "assistant":
            _turn(messages, without="content")["content"] = content
        else:
            messages.append({"role": role, "content": content})
    elif kind == "reasoning":
        parts = checks.items(name, item.get("content") or item.get("summary", ()))
        texts = [str(_field(name, given(name, part), "text")) for part in parts]
        turn = _turn(messages, without="content")
        turn["reasoning_content"] = "\n\n".join(
            filter(None, (turn.get("reasoning_content"), *texts))
        )
    elif kind == "function_call":
        function = {"name": _field(name, item, "name"), "arguments": item.get("arguments")}
        call = {"id": _field(name, item, "call_id"), "type": "function", "function": function}
        _turn(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        call_id, output = _field(name, item, "call_id"), _field(name, item, "output")
        messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
    else:
        raise RefusalError(
            f"{name} has the type {kind!r}, which is not supported. The types are 'message', "
            "'reasoning', 'function_call' and 'function_call_output'.",
            code="unsupported_value",
            param=f"{name}.type",
        )


def _turn(messages: list[Message], without: str | None = None) -> Message:
    """The assistant's turn that is open, or a new one if that has the key `without`."""
    if not messages or messages[-1]["role"] != "assistant" or without in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _field(name: str, item: Json, key: str) -> Any:
    if key not in item:
        message = f"{name} has no {key!r}."
        raise RefusalError(message, code="missing_required_parameter", param=f"{name}.{key}")
    return item[key]
