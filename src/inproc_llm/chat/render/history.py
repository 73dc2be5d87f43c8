"""Reshaping a conversation so that a template shows all of it.

The messages are escaped copies, so these functions may change them, and a marker that they write
becomes a real token.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import unknown_name
from ...results import Message
from ..formats import PLAIN
from ..formats.base import CallSyntax, ChatFormat
from ..messages import ROLES
from .template import Template

# Stands for a turn that a template insists on. Some refuse an empty one.
_FILLER = "..."


def tool_prompt(tools: list[dict[str, Any]], syntax: CallSyntax) -> str:
    """Instructions for a model whose template has none."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = syntax.write([("function_name", {"parameter_name": "value"})])
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call a function, reply with only this:\n{example}\n\n"
        "You will then be given its result. Use the result to answer the user in plain words."
    )


def result_text(content: str) -> str:
    """A tool's result for a user's turn, where the template has no other place for it."""
    return f"<tool_response>\n{content}\n</tool_response>"


def add_to_system(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": _joined(messages[0]["content"], text)}, *messages[1:]]


def fit(
    messages: list[Message], template: Template, format_: ChatFormat, warn: Callable[[str], None]
) -> list[Message]:
    for role in {message["role"] for message in messages}.difference(ROLES):
        if not template.names_role(role):
            raise unknown_name("role", role.encode(errors="ignore").decode()[:100], ROLES)
    if any(m.get("name") and m["role"] != "tool" for m in messages) and not template.shows_names:
        warn("This model's template has no place for a message's name. Put it in the content.")
    if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        messages = _fit_calls(messages, template, format_, warn)
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            # gpt-oss's template reads this name, and refuses it beside both text and calls.
            beside_both = message["content"] and "tool_calls" in message
            message["thinking"] = "" if beside_both else reasoning
    return _fit_systems(messages, template)


def _fit_calls(
    messages: list[Message], template: Template, format_: ChatFormat, warn: Callable[[str], None]
) -> list[Message]:
    native = format_.name != PLAIN.name and template.shows_calls
    if native:
        _rename_ids(messages, format_.name)
    fitted: list[Message] = []
    called = called_since_user = False
    for message, results in _turns(messages):
        called_since_user &= message["role"] != "user"
        if "tool_calls" in message and native:
            if message["content"] and not _shows_text(template, called, called_since_user):
                fitted += _text_apart(message, template, warn)
            fitted += _native_turn(message, results, template)
            called = called_since_user = True
            continue
        if calls := message.pop("tool_calls", None):
            pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            message["content"] = _joined(message["content"], format_.calls.write(pairs))
        if message["role"] == "user" and fitted and fitted[-1].get("holds_results"):
            # Some templates insist that user and assistant take turns.
            message["content"] = _joined(fitted.pop()["content"], message["content"])
        if message["role"] == "tool":
            results = [message, *results]
        else:
            fitted.append(message)
        if results:
            wrapped = (result_text(result["content"]) for result in results)
            before = fitted.pop()["content"] if fitted and fitted[-1]["role"] == "user" else ""
            text = _joined(before, "\n".join(wrapped))
            fitted.append({"role": "user", "content": text, "holds_results": True})
    return [{key: m[key] for key in m if key != "holds_results"} for m in fitted]


def _turns(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message with the tool results that follow it, in the order of its calls."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if turns and message["role"] == "tool":
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    for message, results in turns:
        # Most templates print no ids, so a result is known by its place.
        places = {call["id"]: place for place, call in enumerate(message.get("tool_calls", ()))}
        ranks = [places.get(result.get("tool_call_id"), len(places)) for result in results]
        yield message, [results[n] for n in sorted(range(len(results)), key=ranks.__getitem__)]


def _shows_text(template: Template, called: bool, called_since_user: bool) -> bool:
    """Whether text beside a call is shown. R1's template shows it only beside the first."""
    if not called or not template.shows_text_beside_calls:
        return template.shows_text_beside_calls
    if called_since_user:
        return template.shows_text_in_later_rounds
    return template.shows_text_for_later_questions


def _text_apart(message: Message, template: Template, warn: Callable[[str], None]) -> list[Message]:
    """Take the text out of a message with calls, and return it as a turn before that one."""
    text, message["content"] = message["content"], ""
    if template.shows_two_answers_in_a_row:
        return [{"role": "assistant", "content": text}]
    warn("This model's template has no place for an assistant's text beside its calls.")
    return []


def _native_turn(message: Message, results: list[Message], template: Template) -> list[Message]:
    calls = message["tool_calls"]
    if template.wants_argument_text:
        for call in calls:
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    if len(calls) == 1 or template.shows_parallel_calls:
        return [message, *results]
    turn = []
    for call in calls:
        turn.append({**message, "tool_calls": [call]})
        message = {"role": "assistant", "content": ""}
        if results and results[0].get("tool_call_id") == call["id"]:
            turn.append(results.pop(0))
    return turn + results


def _rename_ids(messages: list[Message], format_name: str) -> None:
    """Mistral's templates demand nine letters or digits. Kimi's print the id as the name."""
    renamed: dict[str, str] = {}
    count = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            new_id = call["id"]
            if format_name == "kimi":
                new_id = f"functions.{call['function']['name']}:{count}"
            elif format_name.startswith("mistral"):
                new_id = _nine_characters(new_id)
            renamed[call["id"]] = new_id
            call["id"] = new_id
            count += 1
        if message.get("tool_call_id") in renamed:
            message["tool_call_id"] = renamed[message["tool_call_id"]]
        elif message["role"] == "tool" and format_name.startswith("mistral"):
            message["tool_call_id"] = _nine_characters(message.get("tool_call_id", ""))


def _nine_characters(call_id: str) -> str:
    if re.fullmatch("[a-zA-Z0-9]{9}", call_id):
        return call_id
    return hashlib.blake2b(ascii(call_id).encode()).hexdigest()[:9]


def _fit_systems(messages: list[Message], template: Template) -> list[Message]:
    for place, message in enumerate(messages):
        if message["role"] == "developer" and (place or not template.knows_developer):
            message["role"] = "system"
    if any(m["role"] == "system" for m in messages[1:]) and not template.shows_later_systems:
        later = [m["content"] for m in messages[1:] if m["role"] == "system"]
        others = [messages[0], *(m for m in messages[1:] if m["role"] != "system")]
        messages = add_to_system(others, _joined(*later))
    users = [message for message in messages if message["role"] == "user"]
    shown = template.shows_system and (
        messages[-1]["role"] == "user" or template.shows_system_whoever_is_last
    )
    if messages[0]["role"] != "system" or (shown and (users or template.shows_system_alone)):
        return messages
    if not users:
        return [{**messages[0], "role": "user"}, *messages[1:]]
    host = users[-1] if template.shows_system else users[0]
    host["content"] = _joined(messages[0]["content"], host["content"])
    return messages[1:]


def loses_part_beside_tools(messages: list[Message], template: Template) -> bool:
    """Some templates write the tools into a user's turn, and assume that there is one."""
    roles = [m["role"] for m in messages if m["role"] not in ("system", "developer")]
    if "user" not in roles and not template.shows_tools_without_user:
        return True
    return roles[:1] != ["user"] and template.swallows_opening_answer


def in_turns(messages: list[Message], template: Template) -> list[Message]:
    """The conversation in the strictest order that a template asks for, with nothing left out.

    The user speaks first, turns alternate, and the assistant speaks after its calls' results.
    """
    leading = list(itertools.takewhile(lambda m: m["role"] in ("system", "developer"), messages))
    turns: list[Message] = []
    for message in messages[len(leading) :]:
        role = message["role"]
        last: Message = turns[-1] if turns else {"role": None}
        if role not in ("user", "assistant", "tool"):
            role, message = "user", {"role": "user", "content": message["content"]}
        if role == "assistant" and not message["content"] and "tool_calls" not in message:
            continue
        joins = role == last["role"] != "tool" and "tool_calls" not in last
        if joins and ("tool_calls" not in message or template.shows_text_beside_calls):
            turns[-1] = last | message | {"content": _joined(last["content"], message["content"])}
            continue
        needs_user = not turns or (joins and not template.shows_two_answers_in_a_row)
        if role == "assistant" and needs_user:
            turns.append({"role": "user", "content": _FILLER})
        elif role == "user" and (last["role"] == "tool" or "tool_calls" in last):
            turns.append({"role": "assistant", "content": _FILLER})
        turns.append(message)
    if not turns:
        return [*leading, {"role": "user", "content": _FILLER}]
    first = turns[0]["content"]
    if first.startswith("<tool_response>") and first.endswith("</tool_response>"):
        # Qwen's templates take such a turn for a result, and then miss a question.
        turns[0] = {**turns[0], "content": _joined(first, _FILLER)}
    return [*leading, *turns]


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
