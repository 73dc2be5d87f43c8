"""The text layer's front: requests to prompts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import checks
from ..errors import InvalidRequestError
from ..options import ChatOptions, GenerateOptions, Sampling
from . import bounds
from .encoder import Encoder, PromptEncoder
from .markers import Detokenizer, Markers
from .messages import copy_messages, normalize, with_reply
from .prompt import Piece, Prompt
from .stops import Needles, StopCutter
from .vocabulary import Vocabulary

_UNSUPPORTED = (ChatOptions.__optional_keys__ - GenerateOptions.__optional_keys__) | {
    "response_format",
    "regex",
    "grammar",
    "one_of",
}


class _Reader:
    reasoning_tokens = 0

    def __init__(self, vocabulary: Vocabulary, sampling: Sampling) -> None:
        self._sampling = sampling
        self._text = Detokenizer(
            vocabulary, Markers(vocabulary), skip_special=sampling.skip_special_tokens
        )
        self._cutter = StopCutter(Needles(sampling.stop), include_stop=sampling.include_stop)
        self._count = 0

    def advance(self, token: int) -> str | None:
        self.feed([token])
        return self._cutter.matched

    def feed(self, token_ids: Sequence[int]) -> Piece:
        piece = Piece()
        for token in token_ids:
            if self._cutter.matched is None:
                self._count += 1
                piece.text += self._cutter.feed(
                    self._text.add(token), armed=self._count > self._sampling.min_tokens
                )
        return piece

    def finish(self, end_token: int | None) -> Piece:
        if self._cutter.matched is not None:
            return Piece()
        last = (
            self._text.add(end_token)
            if end_token is not None and self._sampling.include_stop
            else ""
        )
        return Piece(self._cutter.release() + last + self._text.flush())


class Codec:
    def __init__(
        self,
        tokenizer: Any,
        *,
        model_type: str,
        logits_width: int,
        end_token_ids: frozenset[int],
        chat_template: str | Path | None = None,
        chat_format: str = "auto",
    ) -> None:
        self._vocabulary = Vocabulary(tokenizer, logits_width)
        self._encoder = Encoder(self._vocabulary)
        self.end_token_ids = end_token_ids
        self.chat_template: str | None = (
            str(chat_template) if chat_template else tokenizer.chat_template
        )
        self.format_name = "plain"
        self._prompts = PromptEncoder(self._encoder, self.chat_template or "", ())

    def encode_chat(self, messages: Any, given: Mapping[str, Any], sampling: Sampling) -> Prompt:
        if self.chat_template is None:
            raise InvalidRequestError("This model has no chat template.")
        copied = copy_messages(messages)
        text = self._vocabulary.tokenizer.apply_chat_template(
            self._prompts.escape(normalize(copied)),
            chat_template=self.chat_template,
            tokenize=False,
            add_generation_prompt=True,
        )
        return self._prompt(
            self._prompts.encode(text),
            given,
            sampling,
            lambda reply: with_reply(copied, reply, continued=False),
        )

    def encode_text(
        self, prompt: str | Sequence[int], given: Mapping[str, Any], sampling: Sampling
    ) -> Prompt:
        if isinstance(prompt, str):
            text = bounds.checked_text("prompt", prompt, bounds.MAX_PROMPT_CHARACTERS)
            ids = self._encoder.encode(text, add_special_tokens=True)
        else:
            ids = checks.token_ids("prompt", prompt, self._vocabulary.logits_width)
        return self._prompt(ids, given, sampling, None)

    def encode_rendered(
        self,
        token_ids: Sequence[int],
        given: Mapping[str, Any],
        sampling: Sampling,
        *,
        structural_tag: str | None = None,
        reasoning_first: bool | None = None,
    ) -> Prompt:
        if structural_tag:
            raise InvalidRequestError("structural_tag is not supported yet.")
        return self.encode_text(token_ids, given, sampling)

    def token_text(self, token_id: int) -> str:
        return self._vocabulary.token_bytes(token_id).decode(errors="replace")

    def _prompt(
        self, ids: list[int], given: Mapping[str, Any], sampling: Sampling, conversation: Any
    ) -> Prompt:
        if unsupported := given.keys() & _UNSUPPORTED:
            raise InvalidRequestError(f"Not supported yet: {sorted(unsupported)}.")

        def reader() -> _Reader:
            return _Reader(self._vocabulary, sampling)

        return Prompt(
            ids,
            reader,
            None,
            reader if sampling.stop else None,
            self.end_token_ids,
            None,
            conversation,
        )
