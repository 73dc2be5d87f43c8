"""One sample's tokens to text, reasoning and calls, cut at its stop string."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...options import Sampling
from ...results import ToolCallFragment
from ..prompt import Piece
from ..tokenizer.detokenizer import Detokenizer
from ..tokenizer.stop_strings import Needles, StopCutter
from ..tokenizer.vocabulary import Vocabulary
from .parser import Layout, Parser, Phase


class Reader:
    """An `OutputReader` and a `StopWatcher`: being one class, the two always agree."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        layout: Layout,
        sampling: Sampling,
        stops: Needles | None,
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
        self._matched: str | None = None

    def advance(self, token: int) -> str | None:
        self._read(token)
        return self._matched

    def feed(self, token_ids: Sequence[int]) -> Piece:
        # Token by token, so that the result does not depend on how many came in one step.
        return _joined([self._read(token) for token in token_ids if self._matched is None])

    def finish(self, end_token: int | None) -> Piece:
        if self._matched is not None:
            return Piece()
        self.parser.push(self.detokenizer.flush())
        self.parser.close(cut_off=end_token is None)
        piece = self._collect()
        if self._cutter is not None:
            piece.text += self._cutter.release()
        if end_token is not None and self._sampling.include_stop and self._matched is None:
            special = end_token in self._vocabulary.special_ids
            if not (special and self._sampling.skip_special_tokens):
                piece.text += self._vocabulary.token_bytes(end_token).decode(errors="replace")
        return _joined([piece])

    def _read(self, token: int) -> Piece:
        self.tokens += 1
        was_reasoning = self.parser.phase is Phase.REASONING
        if text := self.detokenizer.add(token):
            if self._drops_space:
                text, self._drops_space = text.removeprefix(" "), False
            self.parser.push(text)
        self.reasoning_tokens += was_reasoning and self.parser.phase is Phase.REASONING
        return self._collect()

    def _collect(self) -> Piece:
        piece, self.parser.piece = self.parser.piece, Piece()
        if piece.text and self._cutter is not None:
            armed = self.tokens > self._sampling.min_tokens
            piece.text = self._cutter.feed(piece.text, armed=armed)
            self._matched = self._cutter.matched
        return piece


def _joined(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1 and not pieces[0].fragments:
        return pieces[0]
    # A fragment with a name starts a call; those after it go on with that call.
    runs: list[list[ToolCallFragment]] = []
    for fragment in (fragment for piece in pieces for fragment in piece.fragments):
        if fragment.name is not None or not runs:
            runs.append([])
        runs[-1].append(fragment)
    merged = [replace(run[0], arguments="".join(part.arguments for part in run)) for run in runs]
    return Piece(
        "".join(piece.text for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        [call for piece in pieces for call in piece.tool_calls],
        merged,
    )
