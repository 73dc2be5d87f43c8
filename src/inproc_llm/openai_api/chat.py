"""`/v1/chat/completions`."""

from __future__ import annotations

from ..openai_shapes import chat_logprobs, new_header
from ..options import ChatOptions
from ..results import Choice, Delta, Reply
from .backend import Backend
from .chunks import ChunkWriter, Delivery
from .events import EventStream
from .fields import Json, take_required, to_options
from .logprobs import LogprobFollower


async def create_chat_completion(backend: Backend, fields: Json) -> Json | EventStream:
    messages, model = take_required(fields, "messages"), fields.pop("model", None)
    delivery = Delivery(fields)
    options = to_options(fields, ChatOptions.__optional_keys__)
    model = backend.select(model, options)
    if delivery.stream:
        writer = _ChatWriter(new_header("chat.completion.chunk", model), delivery)
        return await EventStream([backend.llm.chat_stream(messages, **options)], writer).start()
    reply = await backend.llm.chat(messages, **options)
    completion = {**reply.to_openai(), "model": model}
    for shaped, choice in zip(completion["choices"], reply.choices, strict=True):
        if choice.tool_calls and not choice.text:
            shaped["message"]["content"] = None
        if delivery.return_token_ids:
            shaped["token_ids"] = choice.token_ids
    if delivery.return_token_ids:
        completion["prompt_token_ids"] = reply.prompt_token_ids
    return completion


class _ChatWriter(ChunkWriter):
    """Calls are sent whole, at the end: a chunk cannot take back one that turns out broken."""

    def add(self, delta: Delta) -> list[Json]:
        chunks = []
        # The client's accumulator needs the choices to begin in order, and with no logprobs.
        for index in range(len(self._followers), delta.index + 1):
            self._followers[index] = LogprobFollower()
            chunks.append(self._chunk(index, delta={"role": "assistant"}))
        texts = {"reasoning_content": delta.reasoning, "content": delta.text}
        news = {name: text for name, text in texts.items() if text}
        placed = self._followers[delta.index].add(delta)
        ids = self._ids(token_ids=delta.token_ids)
        if news or placed or ids:
            logprobs = {"content": chat_logprobs(placed)} if placed else None
            chunks.append(self._chunk(delta.index, delta=news, logprobs=logprobs, **ids))
        return chunks

    def end(self, reply: Reply) -> list[Json]:
        chunks = [chunk for item in enumerate(reply.choices) for chunk in self._last_chunks(*item)]
        chunks[-1] |= self._ids(prompt_token_ids=reply.prompt_token_ids)
        return [*chunks, *self._after(reply)]

    def _last_chunks(self, index: int, choice: Choice) -> list[Json]:
        chunks = [
            self._chunk(index, delta={"tool_calls": [{"index": place, **call}]})
            for place, call in enumerate(choice.message.get("tool_calls", ()))
        ]
        logprobs = None
        if choice.logprobs is not None:
            logprobs = {"content": chat_logprobs(self._followers[index].rest(choice))}
        news = {} if choice.text or choice.tool_calls else {"content": ""}
        last = self._chunk(index, delta=news, logprobs=logprobs, finish_reason=choice.finish_reason)
        return [*chunks, last]
