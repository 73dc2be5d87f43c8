"""`/v1/responses`, without stored state: its fields as options of `chat`."""

from __future__ import annotations

import time
from typing import Any, get_args

from openai.types.responses import ResponseIncludable

from ..options import ChatOptions
from ..results import Delta
from ..utils import checks
from .backend import Backend
from .errors import RefusalError
from .events import EventStream
from .fields import (
    Json,
    given,
    refuse_rest,
    take_flag,
    take_include_usage,
    take_required,
    to_options,
    unsupported,
)
from .response_input import to_messages
from .response_output import ResponseWriter, new_id

# A response repeats these fields of its request, or else their defaults.
_REPEATED: Json = {
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    **dict.fromkeys(("instructions", "max_output_tokens", "metadata", "reasoning")),
    **dict.fromkeys(("temperature", "top_p")),
}
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_LOGPROBS = "message.output_text.logprobs"


async def create_response(backend: Backend, fields: Json) -> Json | EventStream:
    repeated = {name: fields.get(name, default) for name, default in _REPEATED.items()}
    if "prompt" in fields:
        raise unsupported("prompt", "No prompts are stored here, so use instructions and input.")
    messages = to_messages(fields.pop("instructions", None), take_required(fields, "input"))
    model, stream = fields.pop("model", None), take_flag(fields, "stream")
    take_include_usage(fields)  # The last event always has the usage.
    options = _options(fields)
    header = {"id": new_id("resp"), "object": "response", "created_at": int(time.time())}
    writer = ResponseWriter({**header, "model": backend.select(model, options), **repeated})
    if stream:
        return await EventStream([backend.llm.chat_stream(messages, **options)], writer).start()
    reply = await backend.llm.chat(messages, **options)
    writer.add(Delta(0, text=reply.text, reasoning=reply.reasoning or ""))
    response: Json = writer.end(reply)[-1]["response"]
    return response


def _options(fields: Json) -> Json:
    if fields.pop("n", 1) != 1:
        raise unsupported("n", "A response has one output. For several, use chat completions.")
    fields.pop("max_tool_calls", None)  # It limits only OpenAI's built-in tools.
    wants_logprobs = _includes_logprobs(fields.pop("include", ()))
    reasoning = given("reasoning", fields.pop("reasoning", None))
    text = given("text", fields.pop("text", None))
    renamed = {
        "max_tokens": fields.pop("max_output_tokens", None),
        "reasoning_effort": reasoning.pop("effort", None),
        "response_format": text.pop("format", None),
    }
    for summary in ("summary", "generate_summary"):  # The reasoning itself is sent, in full.
        reasoning.pop(summary, None)
    refuse_rest("reasoning", reasoning)
    refuse_rest("text", text)
    options = to_options(fields, ChatOptions.__optional_keys__)
    for name, value in renamed.items():
        if value is not None and options.setdefault(name, value) != value:
            raise unsupported(name, "The request gives it under the Responses API's name too.")
    if wants_logprobs:
        options.setdefault("logprobs", True)
    if "tools" in options:
        tools = enumerate(checks.items("tools", options["tools"]))
        options["tools"] = [_function(f"tools[{place}]", tool) for place, tool in tools]
    return options


def _includes_logprobs(include: Any) -> bool:
    """OpenAI's other things to include belong to built-in tools, or to secret reasoning."""
    included = checks.items("include", include)
    for name in included:
        if name not in get_args(ResponseIncludable):
            message = f"include has {name!r}, which is unknown. For logprobs, give {_LOGPROBS!r}."
            raise RefusalError(message, code="unsupported_value", param="include")
    return _LOGPROBS in included


def _function(name: str, value: Any) -> Json:
    tool = given(name, value)
    if (kind := tool.pop("type", None)) != "function":
        message = f"{name} has the type {kind!r}, but only 'function' is supported."
        raise RefusalError(message, code="unsupported_value", param=f"{name}.type")
    function = {key: tool.pop(key) for key in list(tool) if key in _FUNCTION_KEYS}
    refuse_rest(name, {key: value for key, value in tool.items() if value})
    return {"type": "function", "function": function}
