"""Grammars compiled by llguidance for one vocabulary."""

from __future__ import annotations

import re
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING

from ...errors import InvalidRequestError
from ...utils.once import Once
from ..limits import MAX_PROPERTIES
from ..tokenizer.encoder import Encoder
from ..tokenizer.vocabulary import Vocabulary
from .lark import UnenforceableError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_CACHED_GRAMMARS = 64
# Ten times the defaults, which many tools, or a bounded string between tags, use up.
_LEXER_FUEL, _STEP_FUEL = 10_000_000, 2_000_000


class Grammar:
    """A compiled grammar, shared between samples and threads."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        # Finds a grammar that admits nothing, and warms the lexer that each sample copies.
        matcher.compute_bitmask()

    def may_start(self, tokens: list[int]) -> bool:
        return self.new_matcher().validate_tokens(tokens) == len(tokens)

    def new_matcher(self) -> LLMatcher:
        return self._matcher.deep_copy()


class Compiler:
    """Compiles and caches grammars, on the calling thread. Its tables are built on first need."""

    def __init__(self, encoder: Encoder, end_token_ids: frozenset[int]) -> None:
        self.encoder = encoder
        width = encoder.vocabulary.logits_width
        self.mask_bytes = _mask_bytes(width)
        self.end_token_ids = frozenset(id_ for id_ in end_token_ids if id_ < width)
        # The caches wrap functions and not methods, since a reference cycle through `self` would
        # keep a dropped model's tables alive.
        self._tables = Once(partial(_build_tables, encoder, self.end_token_ids))
        self.compile = lru_cache(_CACHED_GRAMMARS)(partial(_compile, self._tables))
        self.overshooting = cache(partial(_overshooting, encoder.vocabulary))
        self.mask = lru_cache(_CACHED_GRAMMARS)(partial(_mask, width))

    def any_tokens(self, text: bytes) -> list[int]:
        """Some ordinary tokens that spell `text`, even if it ends inside a character."""
        return self._tables().tokenize_bytes(text)


def _compile(tables: Once[LLTokenizer], source: str) -> Grammar:
    from llguidance import LLMatcher

    matcher = LLMatcher(tables(), source, log_level=0, limits=_parser_limits())
    grammar = Grammar(matcher)
    if matcher.is_error():
        raise UnenforceableError(_reason(matcher.get_error()))
    return grammar


def _parser_limits() -> LLParserLimits:
    from llguidance import LLParserLimits

    # Any key of an object may come next, and each is an item of the parser's row.
    row = 4 * MAX_PROPERTIES
    return LLParserLimits(
        max_items_in_row=row,
        step_max_items=25 * row,
        initial_lexer_fuel=_LEXER_FUEL,
        step_lexer_fuel=_STEP_FUEL,
        verbose_errors=False,
    )


def _mask_bytes(width: int) -> int:
    return 4 * -(-width // 32)


def _mask(width: int, tokens: frozenset[int], *, allowed: bool = True) -> bytes:
    """A mask that allows only `tokens`, or all but them."""
    bits = 0
    for token in tokens:
        bits |= 1 << token
    if not allowed:
        bits ^= (1 << width) - 1
    return bits.to_bytes(_mask_bytes(width), "little")


def _overshooting(vocabulary: Vocabulary, rest: str, harmless: bytes) -> frozenset[int]:
    """The tokens that start with `rest` and go on with more than `harmless` bytes."""
    start = rest.encode()
    every = map(vocabulary.token_bytes, range(vocabulary.logits_width))
    return frozenset(
        token
        for token, text in enumerate(every)
        if text.startswith(start) and text[len(start) :].strip(harmless)
    )


def _build_tables(encoder: Encoder, end_token_ids: frozenset[int]) -> LLTokenizer:
    from llguidance import LLTokenizer, TokenizerWrapper

    if not end_token_ids:
        raise InvalidRequestError(
            "Constraints and tools need an end token, and this model names none. "
            "Set eos_token_id in its generation_config.json."
        )
    ends = sorted(end_token_ids)
    # llguidance holds the GIL while it builds: from bytes, and in two steps, that is brief.
    wrapped = TokenizerWrapper(_TokenSource(encoder, ends))
    return LLTokenizer(wrapped, eos_token=ends, slices=[]).with_slices(LLTokenizer.general_slices())


def _reason(message: str) -> str:
    """llguidance's message, without the copy of the grammar that follows it."""
    reason = re.split(r"\n +\d+ \| |\n<state>|\n<non-verbose|\n<backtrace>", message)[0].strip()
    if reason == "NoExtensionBias":
        return "no text satisfies it"
    # Drop the position, which refers to the grammar that we wrapped around the user's. Shorten a
    # long message in the middle, since the cause is at its end.
    reason = re.sub(r"^at (1\(8\): |\d+\(\d+\): (?=failed to compile JSON))", "", reason)
    reason = re.sub(r"\.? Enable '\w+' option.*", "", reason)
    return reason if len(reason) < 500 else f"{reason[:200]} ... {reason[-200:]}"


class _TokenSource:
    """Our vocabulary, in the shape that llguidance's `TokenizerWrapper` reads."""

    def __init__(self, encoder: Encoder, ends: list[int]) -> None:
        vocabulary = encoder.vocabulary
        self._encoder = encoder
        self.eos_token_id, self.bos_token_id = ends[0], None
        self.tokens = [vocabulary.token_bytes(id_) for id_ in range(vocabulary.logits_width)]
        reserved = {*encoder.unspellable_ids, *ends}
        self.special_token_ids = sorted(id_ for id_ in reserved if id_ < len(self.tokens))
        self._reserved = reserved
        self._bytes = {
            text: id_
            for id_, text in enumerate(self.tokens)
            if len(text) == 1 and id_ not in reserved
        }

    def __call__(self, text: bytes) -> list[int]:
        ids = self._encoder.spell(text.decode(errors="ignore"))
        ordinary = (id_ for id_ in ids if id_ < len(self.tokens) and id_ not in self._reserved)
        if b"".join(self.tokens[id_] for id_ in ordinary) == text:
            return ids
        # The tokenizer's normaliser changed the text, and a grammar wants it to the byte.
        return [self._bytes[byte] for byte in map(int.to_bytes, text) if byte in self._bytes]
