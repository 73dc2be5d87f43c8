"""A reply in the shape of OpenAI's `ChatCompletion` or `Completion`."""

from __future__ import annotations

import dataclasses
import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any, TypeAlias

from .results import Choice, Logprob, Reply, text_of_token
from .utils.alignment import parts_of_text

Placed: TypeAlias = tuple[Logprob, int]
"""A token, and its offset in the text."""

# JSON has no infinity, so OpenAI reports this for a token that is all but impossible.
_LEAST_LOGPROB = -9999.0


def to_openai(reply: Reply) -> dict[str, Any]:
    is_chat = reply.messages is not None
    shape = _chat_choice if is_chat else _text_choice
    return {
        **new_header("chat.completion" if is_chat else "text_completion", reply.model),
        "choices": [
            {"index": index, "finish_reason": choice.finish_reason, **shape(choice)}
            for index, choice in enumerate(reply.choices)
        ],
        "usage": usage_of([reply]),
    }


def new_header(kind: str, model: str) -> dict[str, Any]:
    """The fields that a completion begins with, and that all chunks of a stream share."""
    return {
        "id": f"{'cmpl' if kind == 'text_completion' else 'chatcmpl'}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }


def usage_of(replies: Sequence[Reply]) -> dict[str, Any]:
    def total(name: str) -> int:
        return sum(getattr(reply.usage, name) for reply in replies)

    return {
        "prompt_tokens": total("prompt_tokens"),
        "completion_tokens": total("completion_tokens"),
        "total_tokens": total("prompt_tokens") + total("completion_tokens"),
        "prompt_tokens_details": {"cached_tokens": total("cached_tokens")},
        "completion_tokens_details": {"reasoning_tokens": total("reasoning_tokens")},
    }


def token_bytes(entry: Logprob) -> bytes:
    return entry.bytes or entry.token.encode()


def answer_tokens(choice: Choice) -> list[Placed]:
    """The choice's logprobs that spell its text, cut to what is in it."""
    if not (entries := list(choice.logprobs or ())):
        return []
    tokens = list(map(token_bytes, entries))
    stop = choice.matched_stop
    parts = parts_of_text(
        tokens,
        choice.text,
        after=choice.reasoning or "",
        before=stop if isinstance(stop, str) else "",
        has_end_token=isinstance(stop, int),
        is_last=not choice.tool_calls,
    )
    if parts is None:  # As in an old pickle, where parts of characters have lost their bytes.
        entries = entries[:-1] if isinstance(stop, int) else entries
        offsets = itertools.accumulate((len(entry.token) for entry in entries), initial=0)
        return list(zip(entries, offsets, strict=False))
    return [
        (
            entries[place]
            if data == tokens[place]
            else dataclasses.replace(entries[place], token=text_of_token(data)),
            offset,
        )
        for place, data, offset in parts
    ]


def _chat_choice(choice: Choice) -> dict[str, Any]:
    if choice.logprobs is None:
        return {"message": choice.message, "logprobs": None}
    content = chat_logprobs(answer_tokens(choice))
    return {"message": choice.message, "logprobs": {"content": content}}


def chat_logprobs(placed: Sequence[Placed]) -> list[dict[str, Any]]:
    return [
        {**_chat_logprob(entry), "top_logprobs": [_chat_logprob(top) for top in entry.top]}
        for entry, _ in placed
    ]


def _chat_logprob(entry: Logprob) -> dict[str, Any]:
    data = None if entry.bytes is None else list(entry.bytes)
    return {"token": str(entry.token), "logprob": max(entry.logprob, _LEAST_LOGPROB), "bytes": data}


def _text_choice(choice: Choice) -> dict[str, Any]:
    logprobs = None if choice.logprobs is None else text_logprobs(answer_tokens(choice))
    return {"text": choice.text, "logprobs": logprobs}


def text_logprobs(placed: Sequence[Placed]) -> dict[str, Any]:
    return {
        "tokens": [_text_token(entry) for entry, _ in placed],
        "token_logprobs": [max(entry.logprob, _LEAST_LOGPROB) for entry, _ in placed],
        "top_logprobs": [
            {_text_token(top): max(top.logprob, _LEAST_LOGPROB) for top in reversed(entry.top)}
            for entry, _ in placed
        ],
        "text_offset": [offset for _, offset in placed],
    }


def _text_token(entry: Logprob) -> str:
    """Parts of characters are spelled as OpenAI does, so that they stay apart as keys."""
    if entry.bytes is None or entry.bytes == entry.token.encode():
        return str(entry.token)
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.bytes)
