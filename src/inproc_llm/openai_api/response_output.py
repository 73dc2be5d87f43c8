"""A reply as the events of `/v1/responses`, the last of which holds the whole response."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

from ..openai_shapes import chat_logprobs
from ..results import Delta, Reply
from .errors import Failure
from .fields import Json
from .logprobs import LogprobFollower


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


@dataclass
class _TextItem:
    """An item of the output that is being written: reasoning, or the answer."""

    kind: Literal["reasoning_text", "output_text"]
    id: str
    output_index: int
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def address(self) -> Json:
        return {"item_id": self.id, "output_index": self.output_index, "content_index": 0}

    def with_logprobs(self, logprobs: list[Json]) -> Json:
        return {"logprobs": list(logprobs)} if self.kind == "output_text" else {}

    def part(self) -> Json:
        part = {"type": self.kind, "text": "".join(self.texts), **self.with_logprobs(self.logprobs)}
        return {**part, "annotations": []} if self.kind == "output_text" else part

    def item(self, status: str, content: list[Json]) -> Json:
        item = {"id": self.id, "status": status, "content": content}
        if self.kind == "output_text":
            return {**item, "type": "message", "role": "assistant"}
        return {**item, "type": "reasoning", "summary": []}


class ResponseWriter:
    """Calls are sent whole, at the end: an event cannot take back one that turns out broken."""

    def __init__(self, header: Json) -> None:
        self._header = header
        self._follower = LogprobFollower()
        self._output: list[Json] = []
        self._reasoning: _TextItem | None = None
        self._answer: _TextItem | None = None
        self._events: list[Json] = []
        self._sequence_number = 0
        for kind in ("response.created", "response.in_progress"):
            self._emit(kind, response=self._response("in_progress"))

    def add(self, delta: Delta) -> list[Json]:
        if delta.reasoning:
            self._reasoning = self._reasoning or self._open("reasoning_text", "rs")
            self._write(self._reasoning, delta.reasoning, [])
        logprobs = chat_logprobs(self._follower.add(delta))
        if delta.text or logprobs:
            self._write_answer(delta.text, logprobs)
        return self._take_events()

    def end(self, reply: Reply) -> list[Json]:
        choice = reply.choices[0]
        status = "incomplete" if choice.finish_reason == "length" else "completed"
        logprobs = chat_logprobs(self._follower.rest(choice))
        if logprobs or (self._answer is None and choice.finish_reason == "stop"):
            self._write_answer("", logprobs)
        for item in filter(None, (self._answer, self._reasoning)):
            self._close(item, status)
        for call in choice.message.get("tool_calls", ()):
            self._write_call(call["id"], **call["function"])
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        response = self._response(status, incomplete_details=details, usage=_usage(reply))
        self._emit(f"response.{status}", response=response)
        return self._take_events()

    def fail(self, failure: Failure) -> list[Json]:
        # The event's type has these fields at the top, but the client raises only for "error".
        details = {"message": failure.message, "code": failure.code, "param": failure.param}
        self._emit("error", **details, **failure.body)
        return self._take_events()

    def _write_answer(self, text: str, logprobs: list[Json]) -> None:
        if self._reasoning is not None:
            self._close(self._reasoning, "completed")
            self._reasoning = None
        self._answer = self._answer or self._open("output_text", "msg")
        self._write(self._answer, text, logprobs)

    def _open(self, kind: Literal["reasoning_text", "output_text"], prefix: str) -> _TextItem:
        item = _TextItem(kind, new_id(prefix), len(self._output))
        self._add_item(item.item("in_progress", []))
        self._emit("response.content_part.added", **item.address, part=item.part())
        return item

    def _write(self, item: _TextItem, text: str, logprobs: list[Json]) -> None:
        item.texts.append(text)
        item.logprobs += logprobs
        details = {**item.address, **item.with_logprobs(logprobs)}
        self._emit(f"response.{item.kind}.delta", **details, delta=text)

    def _close(self, item: _TextItem, status: str) -> None:
        part = item.part()
        details = {**item.address, **item.with_logprobs(item.logprobs)}
        self._emit(f"response.{item.kind}.done", **details, text=part["text"])
        self._emit("response.content_part.done", **item.address, part=part)
        self._finish_item(item.output_index, item.item(status, [part]))

    def _write_call(self, call_id: str, name: str, arguments: str) -> None:
        item = {"type": "function_call", "id": new_id("fc"), "call_id": call_id, "name": name}
        index = len(self._output)
        address = {"item_id": item["id"], "output_index": index}
        self._add_item({**item, "arguments": "", "status": "in_progress"})
        self._emit("response.function_call_arguments.delta", **address, delta=arguments)
        self._emit(
            "response.function_call_arguments.done", **address, name=name, arguments=arguments
        )
        self._finish_item(index, {**item, "arguments": arguments, "status": "completed"})

    def _add_item(self, item: Json) -> None:
        self._emit("response.output_item.added", output_index=len(self._output), item=item)
        self._output.append(item)

    def _finish_item(self, index: int, item: Json) -> None:
        self._output[index] = item
        self._emit("response.output_item.done", output_index=index, item=item)

    def _response(self, status: str, **details: Any) -> Json:
        return {**self._header, "status": status, "output": list(self._output), **details}

    def _emit(self, kind: str, **details: Any) -> None:
        self._events.append({"type": kind, "sequence_number": self._sequence_number, **details})
        self._sequence_number += 1

    def _take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        # OpenAI counts the writes that it bills.
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
