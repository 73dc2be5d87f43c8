"""Finds where the end of one run of tokens has occurred in another, in constant time."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

LONGEST_MATCH = 32
_CANDIDATES = 24


class TokenIndex:
    """Chains the occurrences of each pair of tokens, newest first, as LZ77 compressors do."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        """It may grow. Only a place with a token after it is indexed."""
        self._latest_pair: dict[int, int] = {}
        self._latest_token: dict[int, int] = {}
        self._earlier = array("i", [0])

    def longest_match(self, query: Sequence[int]) -> tuple[int, int]:
        """The length of the longest suffix of `query` found, and the place just after it.

        Only the tokens that `catch_up` has indexed are searched.
        """
        tokens, earlier = self.tokens, self._earlier
        best_length = best_end = 0
        end = self._latest_pair.get(query[-2] << 32 | query[-1], 0) if len(query) > 1 else 0
        for _ in range(_CANDIDATES):
            if not end or best_length == LONGEST_MATCH:
                break
            length, most = 2, min(end, len(query), LONGEST_MATCH)
            while length < most and tokens[end - length - 1] == query[-length - 1]:
                length += 1
            if length > best_length:
                best_length, best_end = length, end
            end = earlier[end]
        if not best_length and (end := self._latest_token.get(query[-1], 0)):
            return 1, end
        return best_length, best_end

    def catch_up(self, most: int) -> int:
        """Index up to `most` further tokens, and return how many that were."""
        first = len(self._earlier)
        tokens, pairs, singles = self.tokens, self._latest_pair, self._latest_token
        for end in range(first, min(len(tokens), first + most)):
            last = tokens[end - 1]
            pair = tokens[end - 2] << 32 | last if end > 1 else -1
            self._earlier.append(pairs.get(pair, 0))
            pairs[pair] = singles[last] = end
        return len(self._earlier) - first
