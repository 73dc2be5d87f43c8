"""A reply in the shape of OpenAI's responses."""

from __future__ import annotations

import itertools
import time
import uuid
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .results import Choice, Logprob, Reply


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


def _chat_choice(choice: Choice) -> dict[str, Any]:
    if choice.logprobs is None:
        return {"message": choice.message, "logprobs": None}
    content = [
        {**_chat_logprob(entry), "top_logprobs": [_chat_logprob(top) for top in entry.top]}
        for entry in choice.logprobs
    ]
    return {"message": choice.message, "logprobs": {"content": content}}


def _chat_logprob(entry: Logprob) -> dict[str, Any]:
    # A token that is part of a character has lost its bytes in `token`.
    raw = None if "\ufffd" in entry.token else list(entry.token.encode())
    return {"token": entry.token, "logprob": entry.logprob, "bytes": raw}


def _text_choice(choice: Choice) -> dict[str, Any]:
    if choice.logprobs is None:
        return {"text": choice.text, "logprobs": None}
    tokens = [entry.token for entry in choice.logprobs]
    logprobs = {
        "tokens": tokens,
        "token_logprobs": [entry.logprob for entry in choice.logprobs],
        "top_logprobs": [
            {top.token: top.logprob for top in reversed(entry.top)} for entry in choice.logprobs
        ],
        "text_offset": list(itertools.accumulate(map(len, tokens), initial=0))[:-1],
    }
    return {"text": choice.text, "logprobs": logprobs}
