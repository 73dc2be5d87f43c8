"""The caller's side of a request: reads the engine's updates into deltas and a reply."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from ..chat.prompt import OutputReader, Piece, Prompt
from ..engine.output_queue import Channel
from ..engine.types import Outcome, RawLogprob, Update
from ..errors import LLMError
from ..options import Sampling
from ..results import Choice, Delta, FinishReason, Logprob, Reply, Timing, ToolCall, Usage


class _Sample:
    """One choice, as far as it has come."""

    def __init__(self, reader: OutputReader) -> None:
        self.reader = reader
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.tool_calls: list[ToolCall] = []
        self.token_ids: list[int] = []
        self.logprobs: list[Logprob] = []
        self.outcome: Outcome | None = None

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.outcome is None:
            return None
        if self.outcome.reason == "stop" and self.tool_calls:
            return "tool_calls"
        return self.outcome.reason

    def read(self, update: Update, logprobs: list[Logprob] | None) -> Delta:
        self.outcome = update.outcome
        piece = self.reader.feed(update.token_ids) if update.outcome is None else self._end(update)
        self.text.append(piece.text)
        self.reasoning.append(piece.reasoning)
        self.tool_calls += piece.tool_calls
        self.token_ids += update.token_ids
        self.logprobs += logprobs or ()
        return Delta(
            index=update.sample,
            text=piece.text,
            reasoning=piece.reasoning,
            tool_calls=piece.tool_calls,
            tool_call_fragments=piece.fragments,
            token_ids=update.token_ids,
            logprobs=logprobs,
            finish_reason=self.finish_reason,
        )

    def _end(self, update: Update) -> Piece:
        assert update.outcome is not None
        stop = update.outcome.matched_stop
        end_token = stop if isinstance(stop, int) else None
        last = self.reader.feed(update.token_ids if end_token is None else update.token_ids[:-1])
        rest = self.reader.finish(end_token)
        return Piece(
            last.text + rest.text,
            last.reasoning + rest.reasoning,
            last.tool_calls + rest.tool_calls,
            last.fragments + rest.fragments,
        )


def _abort_if_alive(reference: weakref.ref[Channel]) -> None:
    if (channel := reference()) is not None:
        channel.abort()


class Exchange:
    """A submitted request. Dropping it aborts the request."""

    def __init__(
        self,
        channel: Channel,
        prompt: Prompt,
        sampling: Sampling,
        token_text: Callable[[int], str],
        model_name: str,
    ) -> None:
        self._channel = channel
        self._prompt = prompt
        self._sampling = sampling
        self._token_text = token_text
        self._model_name = model_name
        # Weakly: the channel holds its reader's task, which a closed event loop never ends.
        weakref.finalize(self, _abort_if_alive, weakref.ref(channel)).atexit = False
        self._samples = [_Sample(prompt.new_reader()) for _ in range(sampling.n)]
        self._unfinished = sampling.n

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    def abort(self) -> None:
        self._channel.abort()

    async def deltas(self) -> list[Delta]:
        """Wait for more deltas. Empty at the end."""
        return [] if self.finished else self._read(await self._channel.receive())

    def deltas_blocking(self) -> list[Delta]:
        return [] if self.finished else self._read(self._channel.receive_blocking())

    async def result(self) -> Reply:
        try:
            while await self.deltas():
                pass
        finally:
            self.abort()
        return self.reply()

    def reply(self) -> Reply:
        if not self.finished:
            raise LLMError("There is no reply: the request was aborted, or has not yet ended.")
        prompt = self._prompt
        outcomes = [sample.outcome for sample in self._samples if sample.outcome is not None]
        choices = [self._choice(sample) for sample in self._samples]
        submitted_at = self._channel.submitted_at
        raw_prompt_logprobs = outcomes[0].prompt_logprobs
        return Reply(
            choices=choices,
            usage=Usage(
                prompt_tokens=len(prompt.token_ids),
                completion_tokens=sum(len(choice.token_ids) for choice in choices),
                cached_tokens=outcomes[0].cached_tokens,
                reasoning_tokens=sum(sample.reader.reasoning_tokens for sample in self._samples),
                drafted_tokens=sum(outcome.drafted_tokens for outcome in outcomes),
                accepted_tokens=sum(outcome.accepted_tokens for outcome in outcomes),
            ),
            prompt_token_ids=prompt.token_ids,
            timing=Timing(
                first_token=min(outcome.first_token_at for outcome in outcomes) - submitted_at,
                total=max(outcome.finished_at for outcome in outcomes) - submitted_at,
            ),
            model=self._model_name,
            prompt_logprobs=(
                None
                if raw_prompt_logprobs is None
                else [None, *map(self._logprob, raw_prompt_logprobs)]
            ),
            messages=prompt.conversation(choices[0].message) if prompt.conversation else None,
        )

    def _read(self, updates: list[Update]) -> list[Delta]:
        deltas = []
        for update in updates:
            raw = update.logprobs
            logprobs = None if raw is None else list(map(self._logprob, raw))
            deltas.append(self._samples[update.sample].read(update, logprobs))
            self._unfinished -= update.outcome is not None
        return deltas

    def _logprob(self, raw: RawLogprob) -> Logprob:
        first, *top = (
            Logprob(token, self._token_text(token), logprob)
            for token, logprob in zip(raw.token_ids, raw.logprobs, strict=True)
        )
        first.top.extend(top)
        return first

    def _choice(self, sample: _Sample) -> Choice:
        reason, parse = sample.finish_reason, self._prompt.parse
        assert reason is not None and sample.outcome is not None
        text = "".join(sample.text)
        return Choice(
            text=text,
            token_ids=sample.token_ids,
            finish_reason=reason,
            matched_stop=sample.outcome.matched_stop,
            reasoning="".join(sample.reasoning) or None,
            tool_calls=sample.tool_calls,
            parsed=parse(text) if parse is not None and reason == "stop" else None,
            logprobs=None if self._sampling.logprobs is None else sample.logprobs,
            hidden_states=sample.outcome.hidden_states,
        )
