"""Text to token ids, keeping the control tokens that users type as plain text.

Users' strings are *escaped* before a template sees them: a lone surrogate, which they cannot hold
themselves, breaks up each control token. Encoding takes the breaks out again.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

from ...errors import ContextLengthError
from ...utils.once import Once
from .. import limits
from .vocabulary import Vocabulary

_BREAK = "\udfff"
# Stands in for the control token before a stretch of text, since some tokenizers add a space at the
# start of a text.
_ANCHOR = "\ufdd0anchor\ufdd1"
_PIECE_CHARACTERS = 16_384


class Encoder:
    """Tokenizes text with a private copy of the tokenizer, which any thread may use."""

    def __init__(self, vocabulary: Vocabulary, context: int) -> None:
        self.vocabulary = vocabulary
        self._context = context
        self._most_tokens = max(2 * context, limits.TOKENS_ALWAYS_READ)
        self.private = Once(lambda: _rebuilt(vocabulary, without=frozenset()))
        self.unspellable_ids = vocabulary.special_ids | {
            id_ for text, id_ in vocabulary.added.items() if len(text.strip()) > 1
        }
        self._plain_encoder = PlainTextEncoder(vocabulary, self.unspellable_ids)

    def spell(self, text: str) -> list[int]:
        """Text from the middle of an output, in ordinary tokens only."""
        return self._plain_encoder.spell(text, first=False)

    def encode_prompt(self, text: str) -> list[int]:
        """Text after one start token, if the tokenizer has one, and before no end token."""
        start, ids = self._start_ids, self.encode(text)
        return ids if ids[:1] == start[:1] else start + ids

    @cached_property
    def _start_ids(self) -> list[int]:
        bare, wrapped = self.encode("a"), self.encode("a", add_special_tokens=True)
        places = (n for n in range(len(wrapped)) if wrapped[n : n + len(bare)] == bare)
        return wrapped[: next(places, 0)]

    def kept_part(self, text: str, kept_tokens: int | None) -> str:
        """The text, if it passes `check_fits`. Of a huge one that will be truncated, only its end.

        A cut changes the tokens next to it, so it is made a whole piece before those that are kept.
        """
        if kept_tokens is not None and len(text) > 2 * self._most_tokens:
            start, tokens = len(text), 0
            while start > 0 and tokens <= min(kept_tokens, self._most_tokens):
                end, start = start, max(start - _PIECE_CHARACTERS, 0)
                tokens += len(self.encode(text[start:end].replace(_BREAK, "")))
            text = text[max(start - _PIECE_CHARACTERS, 0) :]
        self.check_fits(text)
        return text

    def check_fits(self, text: str) -> None:
        """Refuse text far beyond the context early: tokenizing takes 500 bytes a character."""
        most = self._most_tokens
        if len(text) <= 2 * most:
            return
        tokens = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            tokens += len(self.encode(text[start : start + _PIECE_CHARACTERS].replace(_BREAK, "")))
            if tokens > most:
                raise ContextLengthError(
                    f"The prompt has over {most:,} tokens ({len(text):,} characters), but the "
                    f"context holds {self._context:,}. Shorten it."
                )

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Text in which every added token counts as that token."""
        if self.vocabulary.backend is None:
            tokenizer = self.vocabulary.tokenizer
            return list(tokenizer.encode(text, add_special_tokens=add_special_tokens))
        # The batch call releases the GIL; the single one does not.
        batch = self.private().encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)


class PlainTextEncoder:
    """Encodes text as if some added tokens did not exist."""

    def __init__(self, vocabulary: Vocabulary, without: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._without = without
        self._plain = Once(lambda: _rebuilt(vocabulary, without=without, anchor=True))

    def spell(self, text: str, *, first: bool) -> list[int]:
        """Encode `text`. `first` means that it starts the prompt, and follows no other token."""
        vocabulary = self._vocabulary
        if vocabulary.backend is None:
            ids = list(vocabulary.tokenizer.encode(text, add_special_tokens=False))
        else:
            whole = text if first else _ANCHOR + text
            plain = self._plain()
            # The batch call releases the GIL, which is worth it only for a long text.
            if len(text) > _PIECE_CHARACTERS:
                [encoding] = plain.encode_batch([whole], add_special_tokens=False)
            else:
                encoding = plain.encode(whole, add_special_tokens=False)
            pairs = zip(encoding.tokens, encoding.ids, strict=True)
            ids = [vocabulary.added.get(token, id_) for token, id_ in pairs][0 if first else 1 :]
        if len(text) < 2 or self._without.isdisjoint(ids):
            return ids
        # The vocabulary merged the characters into a control token, so encode the halves apart.
        half = len(text) // 2
        return self.spell(text[:half], first=first) + self.spell(text[half:], first=False)


class PromptEncoder:
    """Escapes users' strings for one template, and encodes what the template renders."""

    def __init__(self, encoder: Encoder, template: str, markers: Collection[str]) -> None:
        vocabulary = encoder.vocabulary
        written = template + "\0".join(markers)
        # Qwen's <think> and <tool_call> are control tokens without being flagged special.
        controls = {
            text: id_
            for text, id_ in vocabulary.added.items()
            if len(text.strip()) > 1 and (id_ in vocabulary.special_ids or text in written)
        }
        self._encoder = encoder
        self._control_ids = frozenset(controls.values())
        # Templates cut messages at markers such as </think>, even where those are not tokens.
        guarded = [*controls, *(marker for marker in markers if marker in template)]
        self._pattern = re.compile("|".join(map(re.escape, guarded)) or "(?!)")
        self._plain_encoder = PlainTextEncoder(vocabulary, self._control_ids)

    def escape(self, value: Any) -> Any:
        """A copy of JSON-like data in which no string, key or value, holds a control token."""
        if isinstance(value, str):
            return self._pattern.sub(lambda found: _BREAK.join(found[0]) + _BREAK, value)
        if isinstance(value, list):
            return [self.escape(member) for member in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(member) for key, member in value.items()}
        return value

    def encode(self, rendered: str, kept_tokens: int | None = None) -> list[int]:
        rendered = self._encoder.kept_part(rendered, kept_tokens)
        if _BREAK not in rendered:
            return self._encoder.encode(rendered)
        if self._encoder.vocabulary.backend is None:
            return [id_ for part in rendered.split(_BREAK) for id_ in self._encoder.encode(part)]
        [encoding] = self._encoder.private().encode_batch(
            [rendered.replace(_BREAK, "\ufffd")], add_special_tokens=False
        )
        # Keep the template's control tokens, and redo each stretch between them that has a break.
        ids: list[int] = []
        stretch: list[int] = []
        start = 0
        for token_id, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._control_ids:
                ids += self._redo(rendered[start:begin], stretch, first=not ids)
                ids.append(token_id)
                stretch, start = [], end
            else:
                stretch.append(token_id)
        return ids + self._redo(rendered[start:], stretch, first=not ids)

    def _redo(self, text: str, ids: list[int], *, first: bool) -> list[int]:
        if _BREAK not in text:
            return ids
        return self._plain_encoder.spell(text.replace(_BREAK, ""), first=first)


def sealed(text: str) -> str:
    """Escaped text whose end cannot join what follows into a control token, even once trimmed."""
    words = text.rstrip()
    return words + _BREAK + text[len(words) :] if words else text


def _rebuilt(vocabulary: Vocabulary, *, without: frozenset[int], anchor: bool = False) -> Any:
    """A tokenizer that shares the user's tables, but not the truncation that their calls set."""
    from tokenizers import AddedToken, Tokenizer

    source = vocabulary.backend
    tokenizer = Tokenizer(source.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor"):
        if getattr(source, part) is not None:
            setattr(tokenizer, part, getattr(source, part))
    added = sorted(source.get_added_tokens_decoder().items())
    tokenizer.add_tokens([token for id_, token in added if id_ not in without])
    if anchor:
        tokenizer.add_tokens([AddedToken(_ANCHOR, normalized=False)])
    return tokenizer
