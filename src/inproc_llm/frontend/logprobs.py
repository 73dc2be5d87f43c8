"""Turns the engine's packed logprobs into objects, once somebody reads them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ..engine.types import PackedLogprobs
from ..results import Logprob, text_of_token
from ..utils.deferred import deferred

TokenBytes = Callable[[int], bytes]


def to_objects(packed: PackedLogprobs, token_bytes: TokenBytes) -> list[Logprob]:
    """One for each position. Its alternatives wait, in turn, until its `top` is read."""
    ids, values, width = packed.token_ids, packed.logprobs, packed.width
    return [
        _logprob(
            ids[start],
            values[start],
            deferred(partial(_alternatives, packed, start, token_bytes)) if width > 1 else [],
            token_bytes,
        )
        for start in range(0, len(values), width)
    ]


def _alternatives(packed: PackedLogprobs, start: int, token_bytes: TokenBytes) -> list[Logprob]:
    """A token that could not have been sampled is no alternative."""
    entries = slice(start + 1, start + packed.width)
    pairs = zip(packed.token_ids[entries], packed.logprobs[entries], strict=True)
    return [_logprob(token, value, [], token_bytes) for token, value in pairs if value != -math.inf]


def _logprob(token: int, value: float, top: list[Logprob], token_bytes: TokenBytes) -> Logprob:
    return Logprob(token, text_of_token(token_bytes(token)), value, top)
