"""Drafts by copying: from the sample's own prompt and output, or from recent outputs."""

from __future__ import annotations

from bisect import bisect_right
from collections import abc

from ..engine.scheduler.sequence import Sequence
from .acceptance import AcceptanceStats
from .base import Draft, DraftBudget, Waiting, draft_limit
from .token_index import LONGEST_MATCH, TokenIndex

# The longer a match, the likelier it goes on. Each kind starts at one of these lengths.
_KIND_LENGTHS = (1, 2, 3, 4, 6, 10, 20)
_PRIORS = (0.12, 0.25, 0.4, 0.55, 0.7, 0.82, 0.92)
_KINDS = [bisect_right(_KIND_LENGTHS, length) - 1 for length in range(LONGEST_MATCH + 1)]
_SHORT_MATCH = 4
_BOUNDARY = -1
_STORE_TOKENS = 1 << 17
# Indexing takes about a millisecond for this many tokens, and every stream waits for it. So a long
# prompt is indexed over many steps. Each index also gets enough to keep up with its own output.
_INDEXED_IN_A_STEP = 2048
_INDEXED_FOR_EACH = 48


class RecentOutputs:
    """The latest outputs, in two halves: when the newer is full, the older is dropped."""

    def __init__(self, capacity: int = _STORE_TOKENS) -> None:
        self.indexes: list[TokenIndex] = []
        self._half = capacity // 2
        self._tokens: list[int] = []

    def add(self, tokens: abc.Sequence[int]) -> None:
        kept = [*tokens[-self._half + 1 :], _BOUNDARY]
        if not self.indexes or len(self._tokens) + len(kept) > self._half:
            self._tokens = []
            self.indexes = [TokenIndex(self._tokens), *self.indexes[:1]]
        self._tokens += kept


class _Follower:
    """One sample's best match, which is searched for again only when it breaks or is short."""

    def __init__(self, tokens: list[int], placeholder: int | None) -> None:
        self._never_drafted = (_BOUNDARY, placeholder)
        self.record = AcceptanceStats(_PRIORS)
        self._tokens = tokens
        self.index = TokenIndex(tokens)
        self._text: abc.Sequence[int] = tokens
        self._length = self._end = self._seen = 0

    def propose(self, recent: RecentOutputs, limit: int, min_accept_prob: float) -> Draft:
        self.record.begin(self._tokens)
        self._follow(recent)
        text, record = self._text, self.record
        draft = record.latest.tokens
        for count in range(limit if self._length else 0):
            place = self._end + count
            # A match that runs into the present repeats itself.
            token = text[place] if place < len(text) else draft[place - len(text)]
            if token in self._never_drafted:
                break
            if (
                record.add(token, _KINDS[min(self._length + count, LONGEST_MATCH)])
                < min_accept_prob
            ):
                break
        return record.latest

    def _follow(self, recent: RecentOutputs) -> None:
        tokens = self._tokens
        count = len(tokens) - self._seen
        follows = self._length >= _SHORT_MATCH and (
            self._text[self._end : self._end + count] == tokens[self._seen :]
        )
        self._seen = len(tokens)
        if follows:
            self._length += count
            self._end += count
            return
        self._text = tokens
        self._length, self._end = self.index.longest_match(tokens)
        for index in recent.indexes:
            length, end = index.longest_match(tokens)
            # Among unrelated texts, a short match is mere chance.
            if length > max(self._length, 2) and index.tokens[end] != _BOUNDARY:
                self._text, self._length, self._end = index.tokens, length, end


class NgramProposer:
    waiting: Waiting = "helps"

    def __init__(self, placeholder: int | None = None) -> None:
        """`placeholder` stands for images in prompts, and no reply goes on with it."""
        self._placeholder = placeholder
        self._recent = RecentOutputs()
        self._followers: dict[int, _Follower] = {}

    def propose(self, seqs: abc.Sequence[Sequence], budget: DraftBudget) -> list[Draft]:
        drafts, allowance = [], _INDEXED_IN_A_STEP
        for index in self._recent.indexes:
            allowance -= index.catch_up(allowance // 2)
        for seq in seqs:
            if (limit := draft_limit(seq, budget)) <= 0:
                drafts.append(Draft([], []))  # A reply of a token or two is not worth an index.
                continue
            follower = self._followers.get(seq.id)
            if follower is None:
                follower = self._followers[seq.id] = _Follower(seq.tokens, self._placeholder)
            allowance -= follower.index.catch_up(max(allowance, _INDEXED_FOR_EACH))
            drafts.append(follower.propose(self._recent, limit, budget.min_accept_prob))
        return drafts

    def release(self, seq: Sequence) -> None:
        self._followers.pop(seq.id, None)
        if len(seq.tokens) > seq.prompt_length + 1:
            # With the prompt's end, a repeated request matches from its first token.
            self._recent.add(seq.tokens[max(seq.prompt_length - LONGEST_MATCH, 0) :])

    def free_memory(self) -> None:
        self._recent = RecentOutputs()
