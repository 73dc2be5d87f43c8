"""`/v1/completions`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..batch.pacing import map_paced
from ..openai_shapes import answer_tokens, new_header, text_logprobs, usage_of
from ..options import GenerateOptions
from ..results import Choice, Delta, Logprob, Reply
from .backend import Backend
from .chunks import ChunkWriter, Delivery
from .events import EventStream
from .fields import Json, one_or_many, take_flag, take_required, to_options
from .logprobs import every_token

# OpenAI's default. A base model seldom ends by itself.
_MAX_TOKENS = 16


async def create_completion(backend: Backend, fields: Json) -> Json | EventStream:
    prompts = one_or_many("prompt", take_required(fields, "prompt"))
    model, delivery = fields.pop("model", None), Delivery(fields)
    echo = _Echo(backend) if take_flag(fields, "echo") else None
    if fields.get("best_of") == fields.get("n"):
        fields.pop("best_of", None)
    options = to_options(fields, GenerateOptions.__optional_keys__)
    if "max_completion_tokens" not in options:
        options.setdefault("max_tokens", _MAX_TOKENS)
    if echo:
        options["prompt_logprobs"] = options.get("top_logprobs", options.get("logprobs"))
    header = new_header("text_completion", backend.select(model, options))
    llm = backend.llm
    if delivery.stream:
        streams = [llm.generate_stream(prompt, **options) for prompt in prompts]
        return await EventStream(streams, _TextWriter(header, delivery, prompts, echo)).start()

    # `generate_batch` would hash each prompt's place into the seed.
    replies = await map_paced(partial(llm.generate, **options), prompts, backend.runtime.pace)
    choices: list[Json] = []
    for prompt, reply in zip(prompts, replies, strict=True):
        start = echo.text(prompt) if echo else ""
        for choice in reply.choices:
            shaped = {"index": len(choices), "text": start + choice.text, "logprobs": None}
            if choice.logprobs is not None and echo:
                shaped["logprobs"] = echo.logprobs(start, reply, choice)
            elif choice.logprobs is not None:
                shaped["logprobs"] = text_logprobs(answer_tokens(choice))
            if delivery.return_token_ids:
                shaped |= {
                    "token_ids": choice.token_ids,
                    "prompt_token_ids": reply.prompt_token_ids,
                }
            choices.append({**shaped, "finish_reason": choice.finish_reason})
    return {**header, "choices": choices, "usage": usage_of(replies)}


class _Echo:
    """Puts a prompt before its completion."""

    def __init__(self, backend: Backend) -> None:
        self._decode: Callable[..., str] = backend.runtime.tokenizer.decode
        self._token_text = backend.runtime.chat_processor.token_text

    def text(self, prompt: Any) -> str:
        if isinstance(prompt, str):
            return prompt
        return self._decode(prompt, clean_up_tokenization_spaces=False)

    def logprobs(self, start: str, reply: Reply, choice: Choice) -> Json:
        """An entry for every token, an end token too, since harnesses find theirs by counting."""
        token = reply.prompt_token_ids[0]
        first = Logprob(token, self._token_text(token), 0.0)
        entries = [entry or first for entry in reply.prompt_logprobs or [None]]
        placed = every_token(entries, start, 0)
        placed += every_token(choice.logprobs or [], choice.text, len(start))
        logprobs = text_logprobs(placed)
        # Nothing comes before the first token, so it has no probability.
        logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return logprobs


class _TextWriter(ChunkWriter):
    """With `echo`, logprobs come in a choice's last chunk, since the prompt's arrive at the end."""

    def __init__(
        self, header: Json, delivery: Delivery, prompts: list[Any], echo: _Echo | None
    ) -> None:
        super().__init__(header, delivery, len(prompts))
        self._prompts = prompts
        self._echo = echo
        self._first_index = 0

    def add(self, delta: Delta) -> list[Json]:
        text = delta.text if delta.index in self._followers else self._start() + delta.text
        follower = self._followers[delta.index]
        placed = [] if self._echo else follower.add(delta)
        ids = self._ids(token_ids=delta.token_ids)
        if not (text or placed or ids):
            return []
        logprobs = text_logprobs(placed) if placed else None
        return [self._chunk(self._first_index + delta.index, text=text, logprobs=logprobs, **ids)]

    def end(self, reply: Reply) -> list[Json]:
        chunks = [
            self._chunk(
                self._first_index + index,
                text="",
                logprobs=self._last_logprobs(reply, index),
                finish_reason=choice.finish_reason,
                **self._ids(prompt_token_ids=reply.prompt_token_ids),
            )
            for index, choice in enumerate(reply.choices)
        ]
        self._first_index += len(chunks)
        return [*chunks, *self._after(reply)]

    def _start(self) -> str:
        return self._echo.text(self._prompts[len(self._replies)]) if self._echo else ""

    def _last_logprobs(self, reply: Reply, index: int) -> Json | None:
        choice = reply.choices[index]
        if choice.logprobs is None:
            return None
        if self._echo:
            return self._echo.logprobs(self._start(), reply, choice)
        return text_logprobs(self._followers[index].rest(choice))
