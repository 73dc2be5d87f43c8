"""Turns the engine's packed logprobs into objects, once somebody reads them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat

from ..engine.types import PackedLogprobs
from ..results import Logprob
from ..utils.deferred import build_many, deferred

TokenText = Callable[[int], str]

# Each object that is read gets a list of its own. Until then there is none to collect.
_NO_ALTERNATIVES: list[Logprob] = deferred(list)


def to_objects(packed: PackedLogprobs, token_text: TokenText) -> list[Logprob]:
    """One for each position. Its alternatives wait, in turn, until its `top` is read."""
    ids, values, width = packed.token_ids, packed.logprobs, packed.width
    if width == 1:
        return _objects(ids, values, repeat(_NO_ALTERNATIVES), token_text)
    starts = range(0, len(values), width)
    tops = (deferred(partial(_alternatives, packed, start, token_text)) for start in starts)
    return _objects(ids[::width], values[::width], tops, token_text)


def _alternatives(packed: PackedLogprobs, start: int, token_text: TokenText) -> list[Logprob]:
    """A token that could not have been sampled is no alternative."""
    entries = slice(start + 1, start + packed.width)
    ids, values = packed.token_ids[entries], packed.logprobs[entries]
    objects = _objects(ids, values, repeat(_NO_ALTERNATIVES), token_text)
    return [entry for entry in objects if entry.logprob != -math.inf]


def _objects(
    ids: Sequence[int],
    values: Iterable[float],
    tops: Iterable[list[Logprob]],
    token_text: TokenText,
) -> list[Logprob]:
    return build_many(Logprob, len(ids), ids, map(token_text, ids), values, tops)
