"""The bytes that each token stands for."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

from ...results import text_of_token

_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies write visible bytes as themselves, and the rest as U+0100 and up.
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class Vocabulary:
    """A tokenizer's tokens, looked up one at a time so that nothing is built at start-up."""

    def __init__(self, tokenizer: Any, logits_width: int) -> None:
        self.tokenizer = tokenizer
        self.logits_width = logits_width
        self.backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        added = tokenizer.added_tokens_decoder
        self.added: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        self.special_ids = frozenset(
            {id_ for id_, token in added.items() if token.special} | {*tokenizer.all_special_ids}
        )
        self._decoders = frozenset(_decoder_steps(self.backend))
        added_bytes = {id_: text.encode() for text, id_ in self.added.items()}
        token_bytes = cache(partial(_look_up, tokenizer, self._decoders, added_bytes))
        self.token_bytes: Callable[[int], bytes] = token_bytes
        """Empty for an id that the model has and the tokenizer lacks."""
        self.token_text: Callable[[int], str] = cache(lambda id_: text_of_token(token_bytes(id_)))
        """One token as a `Logprob` shows it, with U+FFFD for part of a character."""

    @property
    def pads_first_word(self) -> bool:
        """Whether a text's first token has a space that is not part of the text."""
        return bool(self._decoders & {"Strip", "Metaspace"})

    def marker_id(self, text: str) -> int | None:
        """The id of an added token that the model can produce."""
        token_id = self.added.get(text)
        return token_id if token_id is not None and token_id < self.logits_width else None


def _look_up(
    tokenizer: Any, decoders: frozenset[str], added: Mapping[int, bytes], token_id: int
) -> bytes:
    if token_id in added:
        return added[token_id]
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        piece = tokenizer.convert_ids_to_tokens(token_id) if token_id < len(tokenizer) else None
    else:
        piece = backend.id_to_token(token_id)
    if piece is None:
        return b""
    if "ByteLevel" in decoders:
        return _byte_level(piece)
    if byte := _FALLBACK_BYTE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    if decoders & {"ByteFallback", "Metaspace"}:
        return str(piece).replace("▁", " ").encode()
    # Any other decoder: see what the token adds after another, with its joining space.
    once, twice = (
        str(tokenizer.decode([token_id] * count, clean_up_tokenization_spaces=False))
        for count in (1, 2)
    )
    return _byte_level(piece) if "\ufffd" in once else twice[len(once) :].encode()


def _byte_level(piece: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, piece))
    except KeyError:
        return piece.encode()


def _decoder_steps(backend: Any) -> Iterator[str]:
    if backend is None or backend.decoder is None:
        return
    waiting = [json.loads(backend.decoder.__getstate__())]
    while waiting:
        step = waiting.pop()
        waiting += step.get("decoders", [])
        if step.get("prepend_scheme") != "never":
            yield step["type"]
