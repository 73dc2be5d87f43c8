"""A reply in the shape of OpenAI's `ChatCompletion` or `Completion`."""

from __future__ import annotations

import dataclasses
import itertools
import time
import uuid
from typing import Any

from .results import Choice, Logprob, Reply, text_of_token
from .utils.alignment import parts_of_text

# JSON has no infinity, so OpenAI reports this for a token that is all but impossible.
_LEAST_LOGPROB = -9999.0


def to_openai(reply: Reply) -> dict[str, Any]:
    is_chat = reply.messages is not None
    shape = _chat_choice if is_chat else _text_choice
    usage = reply.usage
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": reply.model,
        "choices": [
            {"index": index, "finish_reason": choice.finish_reason, **shape(choice)}
            for index, choice in enumerate(reply.choices)
        ],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        },
    }


def _answer_tokens(choice: Choice, entries: list[Logprob]) -> list[tuple[Logprob, int]]:
    """The entries that spell the text, cut to what is in it, each with its offset in the text."""
    tokens = [entry.bytes or entry.token.encode() for entry in entries]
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
    content = [
        {**_chat_logprob(entry), "top_logprobs": [_chat_logprob(top) for top in entry.top]}
        for entry, _ in _answer_tokens(choice, list(choice.logprobs))
    ]
    return {"message": choice.message, "logprobs": {"content": content}}


def _chat_logprob(entry: Logprob) -> dict[str, Any]:
    data = None if entry.bytes is None else list(entry.bytes)
    return {"token": str(entry.token), "logprob": max(entry.logprob, _LEAST_LOGPROB), "bytes": data}


def _text_choice(choice: Choice) -> dict[str, Any]:
    if choice.logprobs is None:
        return {"text": choice.text, "logprobs": None}
    answer = _answer_tokens(choice, list(choice.logprobs))
    logprobs = {
        "tokens": [_text_token(entry) for entry, _ in answer],
        "token_logprobs": [max(entry.logprob, _LEAST_LOGPROB) for entry, _ in answer],
        "top_logprobs": [
            {_text_token(top): max(top.logprob, _LEAST_LOGPROB) for top in reversed(entry.top)}
            for entry, _ in answer
        ],
        "text_offset": [offset for _, offset in answer],
    }
    return {"text": choice.text, "logprobs": logprobs}


def _text_token(entry: Logprob) -> str:
    """Parts of characters are spelled as OpenAI does, so that they stay apart as keys."""
    if entry.bytes is None or entry.bytes == entry.token.encode():
        return str(entry.token)
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.bytes)
