"""Computes the masks of a whole step: for many samples at once, and for each draft position."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ...protocols import MaskRequest
from ...utils.once import Once
from ..grammar.compiler import Compiler
from .bad_words import BadWords
from .guide import GrammarGuide, union

if TYPE_CHECKING:
    from llguidance import LLMatcher

# From this many plain grammars in a step, llguidance's own threads compute their masks.
_WORTH_THREADS = 16


class SampleGuide:
    """The `Guide` of one sample: its grammars and its bad words, with a look ahead along drafts.

    A parser cannot be copied, so the look ahead assumes that the draft changes no phase: the same
    matchers go on, or the same mask holds. `next_mask_was_right` checks that afterwards.
    """

    def __init__(
        self, mask_writer: MaskWriter, grammar: GrammarGuide | None, bad_words: BadWords | None
    ) -> None:
        self.mask_writer = mask_writer
        self._grammar = grammar
        self._bad_words = bad_words
        self._recent: deque[int] = deque(maxlen=bad_words.context if bad_words else 0)
        self._assumed: deque[list[LLMatcher] | bytes | None] = deque()

    @property
    def only_matcher(self) -> LLMatcher | None:
        """The matcher whose mask is the sample's whole mask, if there is such a one."""
        matchers = self._grammar.matchers if self._grammar and not self._bad_words else []
        return matchers[0] if len(matchers) == 1 else None

    def mask(self) -> bytes | None:
        return self.masks(())[0]

    def masks(self, draft: Sequence[int]) -> list[bytes | None]:
        """For the next token, and for the token after each of `draft` as far as can be told."""
        masks = [self._grammar.mask() if self._grammar else None]
        self._assumed.clear()
        for assumed, mask in self._look_ahead(draft, masks[0]):
            self._assumed.append(assumed)
            masks.append(mask)
        if self._bad_words is not None:
            output = list(self._recent)
            for place, mask in enumerate(masks):
                masks[place] = self._without(mask, self._bad_words.banned_after(output))
                output += draft[place : place + 1]
        return masks

    def next_mask_was_right(self) -> bool:
        if not self._assumed:
            return False
        assumed = self._assumed.popleft()
        if self._grammar is None:
            return True
        if isinstance(assumed, list):
            return self._grammar.matchers == assumed
        return not self._grammar.has_matchers and self._grammar.mask() == assumed

    def forced(self) -> Sequence[int]:
        return self._grammar.forced() if self._grammar else ()

    def advance(self, token: int) -> None:
        self._recent.append(token)
        if self._grammar is not None:
            self._grammar.advance(token)

    def _look_ahead(
        self, draft: Sequence[int], first: bytes | None
    ) -> Iterator[tuple[list[LLMatcher] | bytes | None, bytes | None]]:
        """For each draft token: what is assumed to decide the mask after it, and that mask."""
        if self._grammar is None or not self._grammar.has_matchers:
            yield from [(first, first)] * len(draft)
            return
        # Copies, since a matcher that is given a wrong token stays in error.
        alive = [(matcher, matcher.deep_copy()) for matcher in self._grammar.matchers if draft]
        size = self.mask_writer.compiler.mask_bytes
        for token in draft:
            alive = [(matcher, copy) for matcher, copy in alive if copy.consume_token(token)]
            masks = [copy.compute_bitmask()[:size] for _, copy in alive]
            if not alive or any(copy.is_error() for _, copy in alive):
                return
            yield [matcher for matcher, _ in alive], union(masks)

    def _without(self, mask: bytes | None, banned: frozenset[int]) -> bytes | None:
        if not banned:
            return mask
        if mask is None:
            return self.mask_writer.compiler.mask(banned, allowed=False)
        edited = bytearray(mask)
        for token in banned:
            edited[token // 8] &= ~(1 << token % 8)
        return bytes(edited)


def _new_executor() -> Any:
    from llguidance import LLExecutor

    return LLExecutor()


class MaskWriter:
    """Writes the masks of `SampleGuide`s, on the engine thread. A shared mask is written once."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self._executor = Once(_new_executor)

    def write(
        self, requests: Sequence[MaskRequest], out: memoryview
    ) -> tuple[list[Sequence[int | None] | Exception], int]:
        size = self.compiler.mask_bytes
        written, count = self._write_in_parallel(requests, out)
        index_of: dict[int, tuple[int, bytes]] = {}  # By identity, so each mask is kept alive too.

        def index(mask: bytes | None) -> int | None:
            if mask is None:
                return None
            if id(mask) not in index_of:
                place = count + len(index_of)
                index_of[id(mask)] = place, mask
                out[place * size : (place + 1) * size] = mask
            return index_of[id(mask)][0]

        results: list[Sequence[int | None] | Exception] = []
        for place, (guide, draft) in enumerate(requests):
            assert isinstance(guide, SampleGuide)
            try:
                if place not in written:
                    results.append([index(mask) for mask in guide.masks(draft)])
                elif (matcher := guide.only_matcher) is not None and not matcher.is_error():
                    results.append([written[place]])
                elif (mask := guide.mask()) is None:  # The guide raises if it needed the matcher.
                    results.append([None])
                else:
                    out[written[place] * size :][:size] = mask
                    results.append([written[place]])
            except Exception as error:
                results.append(error)
        return results, count + len(index_of)

    def _write_in_parallel(
        self, requests: Sequence[MaskRequest], out: memoryview
    ) -> tuple[dict[int, int], int]:
        """One call that gives up the GIL once. Returns the mask of each request that it covered."""
        matchers = {
            place: matcher
            for place, (guide, draft) in enumerate(requests)
            if not draft and isinstance(guide, SampleGuide) and (matcher := guide.only_matcher)
        }
        if len(matchers) < _WORTH_THREADS:
            return {}, 0
        size, count = self.compiler.mask_bytes, len(matchers)
        buffer = (ctypes.c_char * (count * size)).from_buffer(out)
        jobs = [(matcher, index) for index, matcher in enumerate(matchers.values())]
        self._executor().unsafe_compute_mask_ptr(jobs, ctypes.addressof(buffer), size, count)
        return {place: index for index, place in enumerate(matchers)}, count
