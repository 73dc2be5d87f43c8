"""One sample's tokens to text, reasoning and calls, cut at its stop string."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...options import SamplingParams
from ...results import ToolCallFragment
from ..prompt import ParsedDelta
from ..tokenizer.detokenizer import Detokenizer
from ..tokenizer.stop_strings import StopCutter, StringMatcher
from ..tokenizer.vocabulary import Vocabulary
from .parser import OutputLayout, Parser, Phase


class Reader:
    """Detokenizes and parses one sample's output, and looks for its stop strings.

    It is both the caller's `OutputReader` and the engine's `StopWatcher`, so the two always agree
    on where the text stops.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        layout: OutputLayout,
        sampling: SamplingParams,
        stops: StringMatcher | None,
        *,
        drops_first_space: bool,
    ) -> None:
        self.parser = Parser(layout)
        self.detokenizer = Detokenizer(
            vocabulary, layout.markers, skip_special=sampling.skip_special_tokens
        )
        self.tokens = 0
        self.reasoning_tokens = 0
        self._vocabulary = vocabulary
        self._sampling = sampling
        self._cutter = StopCutter(stops, include_stop=sampling.include_stop) if stops else None
        self._drops_space = drops_first_space
        self._may_reason_again = layout.format.channels
        self._matched: str | None = None

    def advance(self, token: int) -> str | None:
        self._read(token)
        return self._matched

    def feed(self, token_ids: Sequence[int]) -> ParsedDelta:
        if self._is_in_final_answer():
            self.tokens += len(token_ids)
            if text := self.detokenizer.add_all(token_ids):
                self.parser.push(text)
            return _joined([self._collect()])
        deltas = []
        # Reasoning is counted and stop strings are armed token by token, so that the result does
        # not depend on how many tokens came at once.
        for place, token in enumerate(token_ids, 1):
            if self._matched is not None:
                break
            deltas.append(self._read(token))
            if self._is_in_final_answer():
                deltas.append(self.feed(token_ids[place:]))
                break
        return _joined(deltas)

    def finish(self, end_token: int | None) -> ParsedDelta:
        if self._matched is not None:
            return ParsedDelta()
        self.parser.push(self.detokenizer.flush())
        self.parser.close(cut_off=end_token is None)
        delta = self._collect()
        if self._cutter is not None:
            delta.text += self._cutter.release()
        if end_token is not None and self._sampling.include_stop and self._matched is None:
            special = end_token in self._vocabulary.special_ids
            text = self._text_of(end_token)
            if not (special and self._sampling.skip_special_tokens) or text in self._sampling.stop:
                delta.text += text
        return _joined([delta])

    def _is_in_final_answer(self) -> bool:
        """Whether nothing is left that depends on where one token ends and the next begins."""
        in_answer = self.parser.phase is Phase.ANSWER and not self._may_reason_again
        return in_answer and self._cutter is None and not self._drops_space

    def _read(self, token: int) -> ParsedDelta:
        self.tokens += 1
        was_reasoning = self.parser.phase is Phase.REASONING
        if text := self.detokenizer.add(token):
            if self._drops_space:
                text, self._drops_space = text.removeprefix(" "), False
            self.parser.push(text)
        self.reasoning_tokens += was_reasoning and self.parser.phase is Phase.REASONING
        delta = self._collect()
        if self.detokenizer.skips(token):
            delta.text += self._skip(token)
        return delta

    def _skip(self, token: int) -> str:
        """A special token is left out of the text, but a stop string may name it."""
        if self._cutter is None or self.parser.phase is Phase.REASONING or self.parser.in_call:
            return ""
        armed = self.tokens > self._sampling.min_tokens
        text = self._cutter.feed_unseen(self._text_of(token), armed=armed)
        self._matched = self._cutter.matched
        return text

    def _text_of(self, token: int) -> str:
        return self._vocabulary.token_bytes(token).decode(errors="replace")

    def _collect(self) -> ParsedDelta:
        delta, self.parser.delta = self.parser.delta, ParsedDelta()
        if delta.text and self._cutter is not None:
            armed = self.tokens > self._sampling.min_tokens
            delta.text = self._cutter.feed(delta.text, armed=armed)
            self._matched = self._cutter.matched
        return delta


def _joined(deltas: list[ParsedDelta]) -> ParsedDelta:
    if len(deltas) == 1 and not deltas[0].fragments:
        return deltas[0]
    # A fragment with a name starts a call; those after it go on with that call.
    runs: list[list[ToolCallFragment]] = []
    for fragment in (fragment for delta in deltas for fragment in delta.fragments):
        if fragment.name is not None or not runs:
            runs.append([])
        runs[-1].append(fragment)
    merged = [replace(run[0], arguments="".join(part.arguments for part in run)) for run in runs]
    return ParsedDelta(
        "".join(delta.text for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        [call for delta in deltas for call in delta.tool_calls],
        merged,
    )
