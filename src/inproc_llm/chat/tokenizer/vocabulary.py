"""The bytes that each token stands for."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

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
        self._bytes = {id_: text.encode() for text, id_ in self.added.items()}
        self._decoders = frozenset(_decoder_steps(self.backend))

    @property
    def pads_first_word(self) -> bool:
        """Whether a text's first token has a space that is not part of the text."""
        return bool(self._decoders & {"Strip", "Metaspace"})

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for an id that the model has and the tokenizer lacks."""
        known = self._bytes.get(token_id)
        if known is None:
            known = self._bytes[token_id] = self._look_up(token_id)
        return known

    def marker_id(self, text: str) -> int | None:
        """The id of an added token that the model can produce."""
        token_id = self.added.get(text)
        return token_id if token_id is not None and token_id < self.logits_width else None

    def _look_up(self, token_id: int) -> bytes:
        if self.backend is None:
            known = token_id < len(self.tokenizer)
            piece = self.tokenizer.convert_ids_to_tokens(token_id) if known else None
        else:
            piece = self.backend.id_to_token(token_id)
        if piece is None:
            return b""
        if "ByteLevel" in self._decoders:
            return _byte_level(piece)
        if byte := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if self._decoders & {"ByteFallback", "Metaspace"}:
            return str(piece).replace("▁", " ").encode()
        # Any other decoder: see what the token adds after another, with its joining space.
        once, twice = (
            str(self.tokenizer.decode([token_id] * count, clean_up_tokenization_spaces=False))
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
