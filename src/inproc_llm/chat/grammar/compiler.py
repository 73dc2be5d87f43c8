"""Grammars compiled by llguidance for one vocabulary."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING

from ...errors import InvalidRequestError
from ..encoder import Encoder
from ..once import Once
from .depth import check_depth
from .lark import UnenforceableError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 64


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
    """Compiles on the calling thread, and builds llguidance's tables on first need."""

    def __init__(self, encoder: Encoder, end_token_ids: frozenset[int]) -> None:
        self.encoder = encoder
        self._width = encoder.vocabulary.logits_width
        self.mask_bytes = 4 * -(-self._width // 32)
        self.end_token_ids = frozenset(id_ for id_ in end_token_ids if id_ < self._width)
        self._tables = Once(self._build_tables)
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)
        self.overshooting = functools.cache(self._overshooting)
        self.mask = functools.lru_cache(_CACHED_GRAMMARS)(self._mask)
        self._fault = functools.lru_cache(_CACHED_GRAMMARS)(self._find_fault)

    def check(self, source: str) -> None:
        """Raise what `compile` would, at a fraction of its cost."""
        if fault := self._fault(source):
            raise UnenforceableError(fault)

    def any_tokens(self, text: bytes) -> list[int]:
        """Some ordinary tokens that spell `text`, even if it ends inside a character."""
        return self._tables().tokenize_bytes(text)

    def _find_fault(self, source: str) -> str:
        from llguidance import LLMatcher

        check_depth(source)
        failed, messages = LLMatcher.validate_grammar_with_warnings(source, self._tables())
        return _reason(messages[0]) if failed else ""

    def _mask(self, tokens: frozenset[int], *, allowed: bool = True) -> bytes:
        """A mask that allows only `tokens`, or all but them."""
        bits = 0
        for token in tokens:
            bits |= 1 << token
        if not allowed:
            bits ^= (1 << self._width) - 1
        return bits.to_bytes(self.mask_bytes, "little")

    def _overshooting(self, rest: str, harmless: bytes) -> frozenset[int]:
        """The tokens that start with `rest` and go on with more than `harmless` bytes."""
        start = rest.encode()
        every = map(self.encoder.vocabulary.token_bytes, range(self._width))
        return frozenset(
            token
            for token, text in enumerate(every)
            if text.startswith(start) and text[len(start) :].strip(harmless)
        )

    def _compile(self, source: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        check_depth(source)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tables(), source, log_level=0, limits=limits)
        grammar = Grammar(matcher)
        if matcher.is_error():
            raise UnenforceableError(_reason(matcher.get_error()))
        return grammar

    def _build_tables(self) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self.end_token_ids:
            raise InvalidRequestError(
                "Constraints and tools need an end token, and this model names none. "
                "Set eos_token_id in its generation_config.json."
            )
        ends = sorted(self.end_token_ids)
        # llguidance holds the GIL while it builds: from bytes, and in two steps, that is brief.
        wrapped = TokenizerWrapper(_TokenSource(self.encoder, ends))
        return LLTokenizer(wrapped, eos_token=ends, slices=[]).with_slices(
            LLTokenizer.general_slices()
        )


def _reason(message: str) -> str:
    """llguidance's message, without the copy of the grammar that follows it."""
    reason = re.split(r"\n +\d+ \| |\n<state>|\n<non-verbose", message)[0].strip()
    if reason == "NoExtensionBias":
        return "no text satisfies it"
    # The place that it names is in our wrapping, and a long quotation hides the cause at the end.
    reason = re.sub(r"^at 1\(8\): ", "", reason)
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
