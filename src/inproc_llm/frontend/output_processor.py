"""The caller's side of a request: turns the engine's outputs into deltas and a reply."""

from __future__ import annotations

import weakref
from functools import partial

from ..chat.prompt import OutputReader, ParsedDelta, Prompt
from ..engine.output_queue import OutputQueue
from ..engine.types import EngineOutput, FinishInfo, PackedLogprobs
from ..errors import LLMError
from ..options import SamplingParams
from ..results import Choice, Delta, FinishReason, Logprob, Reply, Timing, ToolCall, Usage
from ..utils.deferred import deferred
from .logprobs import TokenText, to_objects


class _Sample:
    """The output of one sample so far, from which its `Choice` is built."""

    def __init__(self, reader: OutputReader) -> None:
        self.reader = reader
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.tool_calls: list[ToolCall] = []
        self.token_ids: list[int] = []
        self.logprobs: PackedLogprobs | None = None
        self.finish_info: FinishInfo | None = None

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.finish_info is None:
            return None
        if self.finish_info.reason == "stop" and self.tool_calls:
            return "tool_calls"
        return self.finish_info.reason

    def read(self, output: EngineOutput) -> ParsedDelta:
        self.finish_info = output.finish_info
        parsed = (
            self.reader.feed(output.token_ids) if output.finish_info is None else self._end(output)
        )
        self.text.append(parsed.text)
        self.reasoning.append(parsed.reasoning)
        self.tool_calls += parsed.tool_calls
        self.token_ids += output.token_ids
        if output.logprobs is not None:
            self.logprobs = self.logprobs or PackedLogprobs(output.logprobs.width)
            self.logprobs.extend(output.logprobs)
        return parsed

    def _end(self, output: EngineOutput) -> ParsedDelta:
        assert output.finish_info is not None
        stop = output.finish_info.matched_stop
        end_token = stop if isinstance(stop, int) else None
        last = self.reader.feed(output.token_ids if end_token is None else output.token_ids[:-1])
        rest = self.reader.finish(end_token)
        return ParsedDelta(
            last.text + rest.text,
            last.reasoning + rest.reasoning,
            last.tool_calls + rest.tool_calls,
            last.fragments + rest.fragments,
        )


def _abort_if_alive(reference: weakref.ref[OutputQueue]) -> None:
    if (output_queue := reference()) is not None:
        output_queue.abort()


def _prompt_logprobs(packed: PackedLogprobs, token_text: TokenText) -> list[Logprob | None]:
    return [None, *to_objects(packed, token_text)]


class OutputProcessor:
    """Turns one request's engine outputs into deltas and a reply.

    Dropping it aborts the request.
    """

    def __init__(
        self,
        output_queue: OutputQueue,
        prompt: Prompt,
        sampling: SamplingParams,
        token_text: TokenText,
        model_name: str,
    ) -> None:
        self._output_queue = output_queue
        self._prompt = prompt
        self._token_text = token_text
        self._model_name = model_name
        # The finalizer refers to the queue weakly. The queue holds the task that reads it, and a
        # task on a closed event loop never ends, so a strong reference would leak both.
        weakref.finalize(self, _abort_if_alive, weakref.ref(output_queue)).atexit = False
        self._samples = [_Sample(prompt.new_reader()) for _ in range(sampling.n)]
        self._unfinished = sampling.n

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    def abort(self) -> None:
        self._output_queue.abort()

    async def deltas(self) -> list[Delta]:
        """Wait for more deltas. Empty at the end."""
        return [] if self.finished else self._read(await self._output_queue.receive())

    def deltas_blocking(self) -> list[Delta]:
        return [] if self.finished else self._read(self._output_queue.receive_blocking())

    async def result(self) -> Reply:
        try:
            while not self.finished and (outputs := await self._output_queue.receive()):
                for output in outputs:
                    self._parse(output)
        finally:
            self.abort()
        return self.reply()

    def reply(self) -> Reply:
        if not self.finished:
            raise LLMError("There is no reply: the request was aborted, or has not yet ended.")
        prompt = self._prompt
        finish_infos = [
            sample.finish_info for sample in self._samples if sample.finish_info is not None
        ]
        choices = [self._choice(sample) for sample in self._samples]
        submitted_at = self._output_queue.submitted_at
        raw_prompt_logprobs = finish_infos[0].prompt_logprobs
        return Reply(
            choices=choices,
            usage=Usage(
                prompt_tokens=len(prompt.token_ids),
                completion_tokens=sum(len(choice.token_ids) for choice in choices),
                cached_tokens=finish_infos[0].cached_tokens,
                reasoning_tokens=sum(sample.reader.reasoning_tokens for sample in self._samples),
                drafted_tokens=sum(info.drafted_tokens for info in finish_infos),
                accepted_tokens=sum(info.accepted_tokens for info in finish_infos),
            ),
            prompt_token_ids=prompt.token_ids,
            timing=Timing(
                first_token=min(info.first_token_at for info in finish_infos) - submitted_at,
                total=max(info.finished_at for info in finish_infos) - submitted_at,
            ),
            model=self._model_name,
            prompt_logprobs=(
                None
                if raw_prompt_logprobs is None
                else deferred(partial(_prompt_logprobs, raw_prompt_logprobs, self._token_text))
            ),
            messages=prompt.conversation(choices[0].message) if prompt.conversation else None,
        )

    def _parse(self, output: EngineOutput) -> ParsedDelta:
        self._unfinished -= output.finish_info is not None
        return self._samples[output.sample].read(output)

    def _read(self, outputs: list[EngineOutput]) -> list[Delta]:
        deltas = []
        for output in outputs:
            parsed = self._parse(output)
            deltas.append(
                Delta(
                    index=output.sample,
                    text=parsed.text,
                    reasoning=parsed.reasoning,
                    tool_calls=parsed.tool_calls,
                    tool_call_fragments=parsed.fragments,
                    token_ids=output.token_ids,
                    logprobs=self._logprobs(output.logprobs),
                    finish_reason=self._samples[output.sample].finish_reason,
                )
            )
        return deltas

    def _logprobs(self, packed: PackedLogprobs | None) -> list[Logprob] | None:
        return None if packed is None else deferred(partial(to_objects, packed, self._token_text))

    def _choice(self, sample: _Sample) -> Choice:
        reason, parse = sample.finish_reason, self._prompt.parse
        assert reason is not None and sample.finish_info is not None
        text = "".join(sample.text)
        return Choice(
            text=text,
            token_ids=sample.token_ids,
            finish_reason=reason,
            matched_stop=sample.finish_info.matched_stop,
            reasoning="".join(sample.reasoning) or None,
            tool_calls=sample.tool_calls,
            parsed=parse(text) if parse is not None and reason == "stop" else None,
            logprobs=self._logprobs(sample.logprobs),
            hidden_states=sample.finish_info.hidden_states,
        )
