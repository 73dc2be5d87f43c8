"""The conversion of a batch row's reply to and from JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args

from ..chat.prompt import Prompt
from ..frontend.runtime import Runtime
from ..results import Choice, FinishReason, Logprob, Reply, Timing, ToolCall, Usage


def to_record(reply: Reply) -> dict[str, Any]:
    """A reply as JSON, without the prompt, the messages and `.parsed`, which `restore` rebuilds."""
    return {
        "choices": [
            {
                "text": choice.text,
                "reasoning": choice.reasoning,
                "tool_calls": [dataclasses.asdict(call) for call in choice.tool_calls],
                "finish_reason": choice.finish_reason,
                "matched_stop": choice.matched_stop,
                "token_ids": choice.token_ids,
                "logprobs": _pack(choice.logprobs),
            }
            for choice in reply.choices
        ],
        "prompt_logprobs": _pack(reply.prompt_logprobs),
        "usage": dataclasses.asdict(reply.usage),
        "timing": dataclasses.asdict(reply.timing),
    }


def restore(record: Mapping[str, Any], prompt: Prompt, runtime: Runtime) -> Reply | None:
    """Rebuild a reply from its record and its prompt. None if the record is damaged."""
    token_text = runtime.chat_processor.token_text
    try:
        choices = [_choice(stored, prompt, token_text) for stored in record["choices"]]
        message = choices[0].message
        return Reply(
            choices=choices,
            usage=Usage(**{name: _whole(count) for name, count in dict(record["usage"]).items()}),
            prompt_token_ids=prompt.token_ids,
            timing=Timing(**record["timing"]),
            model=runtime.info.name,
            prompt_logprobs=_unpack(record["prompt_logprobs"], token_text),
            messages=prompt.conversation(message) if prompt.conversation else None,
        )
    except (LookupError, OverflowError, TypeError, ValueError):
        return None


def _choice(stored: Mapping[str, Any], prompt: Prompt, token_text: Callable[[int], str]) -> Choice:
    text, reason, stop = stored["text"], stored["finish_reason"], stored["matched_stop"]
    if not (isinstance(text, str) and isinstance(stored["token_ids"], list)):
        raise TypeError("not a choice")
    if reason not in get_args(FinishReason):
        raise ValueError("not a finish reason")
    return Choice(
        text=text,
        token_ids=list(map(_whole, stored["token_ids"])),
        finish_reason=reason,
        matched_stop=stop if isinstance(stop, str | None) else _whole(stop),
        reasoning=stored["reasoning"],
        tool_calls=[ToolCall(**call) for call in stored["tool_calls"]],
        parsed=prompt.parse(text) if prompt.parse is not None and reason == "stop" else None,
        logprobs=_unpack(stored["logprobs"], token_text),
    )


def _whole(number: Any) -> int:
    """An integer, which some tools write back as 5.0."""
    if type(number) not in (int, float) or number != int(number):
        raise ValueError("not an integer")
    return int(number)


def _pack(entries: Iterable[Logprob | None] | None) -> list[Any] | None:
    if entries is None:
        return None
    return [
        entry and [entry.token_id, entry.token, entry.logprob, _pack(entry.top)]
        for entry in entries
    ]


def _unpack(entries: list[Any] | None, token_text: Callable[[int], str]) -> Any:
    def unpack(token_id: int, token: str, logprob: float, top: list[Any]) -> Logprob:
        token_id = _whole(token_id)
        # The bytes of a part of a character are not stored, so the tokenizer gives them again.
        text = token_text(token_id) if "\ufffd" in token else token
        return Logprob(token_id, text, float(logprob), _unpack(top, token_text))

    return None if entries is None else [entry and unpack(*entry) for entry in entries]
