"""Turns the engine's outputs into the router's chunks and completions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..engine.output_queue import OutputQueue
from ..engine.types import EngineOutput, FinishInfo, RawLogprob
from .calls import send
from .requests import Generation


@dataclass(slots=True)
class _Sample:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[RawLogprob] = field(default_factory=list)
    streamed: int = 0
    finish_info: FinishInfo | None = None


class Responder:
    """Builds and sends the responses to one Generate request.

    The ids always include the token that stopped the sample: the router hides it or not.
    """

    def __init__(self, generation: Generation) -> None:
        self._protocol = generation.protocol
        self._generation = generation
        self._engine_request = generation.engine_request
        self._samples = {index: _Sample() for index in range(self._engine_request.sampling.n)}
        self._prompt_logprobs: list[RawLogprob] | None = None

    async def relay(
        self, output_queue: OutputQueue, context: Any, *, send_headers: bool = False
    ) -> None:
        """Send a request's outputs until it ends. On an error or a cancel, it is aborted."""
        try:
            if send_headers:
                await context.send_initial_metadata(())
            while outputs := await output_queue.receive():
                await self.send(outputs, context)
        finally:
            output_queue.abort()

    async def send(self, outputs: Sequence[EngineOutput], context: Any) -> None:
        for response in self._responses(outputs):
            await send(context, response)

    def _responses(self, outputs: Sequence[EngineOutput]) -> Iterator[Any]:
        """A reader that has fallen behind gets one chunk for all of a sample's new tokens."""
        for output in outputs:
            sample = self._samples[output.sample]
            sample.token_ids += output.token_ids
            sample.logprobs += output.logprobs or ()
            sample.finish_info = end = output.finish_info
            if end is not None and end.matched_stop in self._generation.sent_ends:
                sample.token_ids[-1] = self._generation.sent_ends[end.matched_stop]
            if output.finish_info is not None and output.sample == 0:
                packed = output.finish_info.prompt_logprobs
                self._prompt_logprobs = None if packed is None else list(packed)
        if not self._engine_request.stream:
            # The router numbers choices by their arrival, so each waits for those before it.
            while self._samples and self._samples[index := next(iter(self._samples))].finish_info:
                yield self._complete(index)
            return
        for index in dict.fromkeys(output.sample for output in outputs):
            sample = self._samples[index]
            unsent = len(sample.token_ids) - sample.streamed
            if unsent and (sample.finish_info or unsent >= self._generation.chunk_tokens):
                yield self._chunk(index, sample)
            if sample.finish_info:
                yield self._complete(index)

    def _chunk(self, index: int, sample: _Sample) -> Any:
        messages = self._protocol.messages
        first, sample.streamed = sample.streamed, len(sample.token_ids)
        chunk = messages.GenerateStreamChunk(
            index=index,
            token_ids=sample.token_ids[first:],
            prompt_tokens=len(self._engine_request.prompt),
            completion_tokens=len(sample.token_ids),
            output_logprobs=self._output_logprobs(sample.logprobs[first:]),
        )
        return messages.GenerateResponse(request_id=self._generation.id, chunk=chunk)

    def _complete(self, index: int) -> Any:
        sample = self._samples.pop(index)
        finish_info = sample.finish_info
        assert finish_info is not None
        stop = finish_info.matched_stop
        complete = self._protocol.build(
            "GenerateComplete",
            index=index,
            output_ids=sample.token_ids,
            finish_reason=finish_info.reason,
            matched_token_id=stop if isinstance(stop, int) else None,
            matched_stop_str=stop if isinstance(stop, str) else None,
            prompt_tokens=len(self._engine_request.prompt),
            completion_tokens=len(sample.token_ids),
            cached_tokens=finish_info.cached_tokens,
            reasoning_tokens=self._reasoning_tokens(sample.token_ids, isinstance(stop, int)),
            spec_draft_tokens=finish_info.drafted_tokens,
            spec_accepted_tokens=finish_info.accepted_tokens,
            output_logprobs=self._output_logprobs(sample.logprobs),
            input_logprobs=self._input_logprobs()
            if index == 0 or not self._engine_request.stream
            else None,
            all_hidden_states=self._hidden_states(finish_info),
        )
        response = self._protocol.messages.GenerateResponse
        return response(request_id=self._generation.id, complete=complete)

    def _reasoning_tokens(self, token_ids: list[int], has_end_token: bool) -> int:
        if not self._generation.counts_reasoning:
            return 0
        reader = self._generation.prompt.new_reader()
        reader.feed(token_ids[:-1] if has_end_token else token_ids)
        reader.finish(token_ids[-1] if has_end_token else None)
        return reader.reasoning_tokens

    def _output_logprobs(self, entries: list[RawLogprob]) -> dict[str, Any] | None:
        if not entries:
            return None
        return {
            "token_ids": [entry.token_ids[0] for entry in entries],
            "token_logprobs": [entry.logprobs[0] for entry in entries],
            "top_logprobs": _alternatives(entries)
            if self._engine_request.sampling.logprobs
            else None,
        }

    def _input_logprobs(self) -> dict[str, Any] | None:
        start = self._generation.logprobs_from
        if (
            start is None
            or self._prompt_logprobs is None
            or start == len(self._engine_request.prompt)
        ):
            return None
        entries = self._prompt_logprobs[start - self._engine_request.inspect_from :]
        # As in SGLang, the first token that is reported has no logprob.
        return {
            "token_ids": self._engine_request.prompt[start:],
            "token_logprobs": [{}, *({"value": entry.logprobs[0]} for entry in entries)],
            "top_logprobs": [{}, *_alternatives(entries)]
            if self._engine_request.sampling.logprobs
            else None,
        }

    def _hidden_states(self, finish_info: FinishInfo) -> list[Any]:
        return [
            self._protocol.messages.HiddenStates(values=row, layer=layer, position=position)
            for layer, rows in (finish_info.hidden_states or {}).items()
            for position, row in enumerate(rows.numpy(), self._engine_request.inspect_from)
        ]


def _alternatives(entries: list[RawLogprob]) -> list[dict[str, Any]]:
    return [{"token_ids": ids[1:], "values": logprobs[1:]} for ids, logprobs in entries]
