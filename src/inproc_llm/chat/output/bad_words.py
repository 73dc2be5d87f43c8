"""Keeps the token sequences of some words out of the output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .. import limits
from ..tokenizer.encoder import Encoder


class BadWords:
    """Bans a word's last token wherever the output ends with the tokens before it."""

    def __init__(self, words: Iterable[str], encoder: Encoder) -> None:
        last_tokens: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for word in words:
            limits.checked_text("Each of bad_words", word, len(word))
            for text in {word, word.lstrip(" "), " " + word.lstrip(" ")} - {"", " "} or {word}:
                # The two differ for a special token, and where a tokenizer pads a text's start.
                for ids in (encoder.encode(text), encoder.spell(text)):
                    if ids and max(ids) < encoder.vocabulary.logits_width:
                        last_tokens[tuple(ids[:-1])].add(ids[-1])
        self._always = frozenset(last_tokens.pop((), ()))
        self._after = dict(last_tokens)
        self._lengths = sorted(set(map(len, self._after)))
        self.context = max(self._lengths, default=0)
        """How many of the output's last tokens matter."""

    def banned_after(self, output: Sequence[int]) -> frozenset[int]:
        banned = self._always
        for length in self._lengths:
            if tokens := self._after.get(tuple(output[-length:])):
                banned |= tokens
        return banned
