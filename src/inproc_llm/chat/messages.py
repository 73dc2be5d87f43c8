"""OpenAI-style messages, checked and brought into one shape."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InvalidRequestError
from ..results import Message
from ..utils import checks
from . import limits
from .formats.base import Thinking
from .formats.tool_results import with_labels
from .images import marks
from .images.parts import IMAGE_PARTS, ImagePart, is_image_part, read_part

ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_OTHER_MEDIA = ("audio", "audio_url", "input_audio", "video", "video_url", "input_video")


class Conversation(list[Message]):
    """A plain list, except that a notebook finds small JPEG files of its images on it."""

    thumbnails: Sequence[bytes] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles name only the public classes, which never move.
        return list, (list(self),)


def copy_messages(messages: Any) -> tuple[list[Message], list[ImagePart]]:
    """The caller's messages as dicts that share nothing with theirs, and their images.

    An image's part in the copy holds only its number.
    """
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if isinstance(messages, Mapping | bytes) or not hasattr(messages, "__iter__"):
        raise checks.invalid("messages", "a string or a list of messages", messages)
    listed = list(map(without_missing, checks.items("messages", messages, limits.MAX_MESSAGES)))
    images: list[ImagePart] = []
    listed = [_without_images(place, message, images) for place, message in enumerate(listed)]
    most = limits.MAX_PROMPT_CHARACTERS
    copied: list[Message] = limits.plain_copy("messages", listed, most, with_labels)
    if not copied:
        raise InvalidRequestError("messages is empty: give at least one message.")
    for place, message in enumerate(copied):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise checks.invalid(f"messages[{place}]", "a dict with 'role' and 'content'", message)
    return copied, images


def has_images(messages: Any) -> bool:
    """A quick look at messages that are not yet checked. It finds those in dicts and lists."""
    listed = messages if isinstance(messages, list | tuple) else ()
    contents = (message.get("content") for message in listed if isinstance(message, dict))
    return any(any(map(is_image_part, parts)) for parts in contents if isinstance(parts, list))


def _without_images(place: int, given: Any, images: list[ImagePart]) -> Any:
    """A message with its images moved to `images`. They are no text, and have their own limits."""
    message = _opened(given)
    content = _opened(message.get("content")) if isinstance(message, Mapping) else None
    if not isinstance(content, list | tuple):
        return message
    parts = list(map(_opened, content))
    if message.get("role") == "tool" and not is_parts(parts):
        return message
    for index, part in enumerate(parts):
        name = f"messages[{place}].content[{index}]"
        if _kind(part) in _OTHER_MEDIA:
            raise _unsupported(f"messages[{place}]", part)
        if is_image_part(part):
            if len(images) == limits.MAX_IMAGES:
                raise InvalidRequestError(
                    f"messages has more than the limit of {limits.MAX_IMAGES} images."
                )
            parts[index] = {"type": "image", "image": len(images)}
            images.append(read_part(name, part))
    return {**message, "content": parts}


def _opened(item: Any) -> Any:
    """A Pydantic object or a dataclass as a dict, and a Parquet file's array of parts as a list."""
    is_record = hasattr(item, "model_dump") or dataclasses.is_dataclass(item)
    is_array = hasattr(item, "tobytes") and getattr(item, "dtype", None) == "O"
    return limits.simpler("messages", item) if is_record or is_array else item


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


def normalize(messages: list[Message], *, keeps_parts: bool) -> list[Message]:
    """Messages with string content, `reasoning_content`, and calls that results point to.

    Every call has an id and a dict of arguments. No key is None, and `tool_calls` is never empty.
    With `keeps_parts`, a list of parts becomes a string with marks, from which it can be had again.
    """
    normal = []
    unanswered: list[dict[str, Any]] = []
    for place, given in enumerate(messages):
        name = f"messages[{place}]"
        message = _with_text(name, given, keeps_parts)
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
    messages: list[Message],
    reply: Message,
    *,
    continued: bool,
    markers: Thinking | None,
    images: Sequence[ImagePart],
    thumbnails: Sequence[bytes],
) -> list[Message]:
    """A copy of the conversation, with `reply` appended or joined to the last message."""
    copied: list[Message] = json.loads(json.dumps(messages))
    if continued:
        reply = _continued(copied.pop(), reply, markers, keeps_parts=bool(images))
    if not images:
        return [*copied, reply]
    conversation = Conversation([*copied, reply])
    conversation.thumbnails = thumbnails
    for message in conversation:
        parts = message.get("content")
        if isinstance(parts, list) and (message["role"] != "tool" or is_parts(parts)):
            parts[:] = (images[p["image"]].as_given() if is_image_part(p) else p for p in parts)
    return conversation


def _continued(
    given: Message, reply: Message, markers: Thinking | None, *, keeps_parts: bool
) -> Message:
    last = _with_text("The last message", given, keeps_parts)
    split_reasoning(last, markers)
    joined = {**last, **reply, "role": last["role"]}
    for key in ("content", "reasoning_content"):
        if key in joined:
            joined[key] = last.get(key, "") + (reply.get(key) or "")
    if "reasoning_content" in joined:
        joined["reasoning_content"] = marks.as_lines(joined["reasoning_content"])
    if joined.pop("has_parts", False):
        joined["content"] = marks.to_parts(joined["content"])
    return joined


def _with_text(name: str, given: Message, keeps_parts: bool) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    if "audio" in message:
        raise InvalidRequestError(f"{name} holds audio, but only text and images are supported.")
    if "images" in message:
        raise InvalidRequestError(
            f"{name} has the key 'images'. Put each in its content, as a part "
            "{'type': 'image', 'image': ...}."
        )
    if "function_call" in message or message["role"] == "function":
        raise InvalidRequestError(
            f"{name} uses the old function-calling form. Use tool_calls and the role 'tool'."
        )
    if "content" not in given and message["role"] != "assistant":
        raise InvalidRequestError(f"{name} has no 'content'. Its keys are {list(given)}.")
    thoughts = [message.pop(key) for key in _REASONING_KEYS if key in message][:1]
    content = message.get("content", "")
    if message["role"] == "tool" and not (isinstance(content, str) or is_parts(content)):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        thoughts += [part.get("thinking") for part in content if _kind(part) == "thinking"]
        texts = [_part(name, part) for part in content if _kind(part) != "thinking"]
        content = marks.joined(texts) if keeps_parts else "\n".join(texts)
        message |= {"has_parts": True} if keeps_parts else {}
    if not isinstance(content, str):
        raise checks.invalid(f"{name}.content", "a string or a list of parts", content)
    if not all(isinstance(thought, str) for thought in thoughts):
        raise checks.invalid(f"The reasoning of {name}", "a string", thoughts[0])
    refusal = str(message.pop("refusal", ""))
    message["content"] = "\n".join(filter(None, (content, refusal)))
    if any(thoughts):
        message["reasoning_content"] = "\n".join(thoughts)
    return message


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else None


def is_parts(result: Any) -> bool:
    """Whether a tool's result is content parts, as opposed to data."""
    if not isinstance(result, list) or not result:
        return False
    # Beside an image, any other medium is meant to be shown too, and so must be refused.
    others = _OTHER_MEDIA if any(map(is_image_part, result)) else ("input_audio",)
    return all(_kind(part) in (*_TEXT_PARTS, *IMAGE_PARTS, *others) for part in result)


def _unsupported(name: str, part: Any) -> InvalidRequestError:
    return InvalidRequestError(
        f"{name} has a part of type {_kind(part)!r}, but only text and images are supported."
    )


def _part(name: str, part: Any) -> str:
    if isinstance(part, str):
        return part
    if is_image_part(part):
        return marks.image_mark(part["image"])
    if _kind(part) not in (*_TEXT_PARTS, None):
        raise _unsupported(name, part)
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
