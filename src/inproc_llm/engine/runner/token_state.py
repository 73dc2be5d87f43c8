"""Works out the rows of the token state with which a sequence starts: its counts and its bias."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left
from collections import Counter

from ...options import SamplingParams
from ..ops import request_table as rt
from ..scheduler.output import NewSequence
from .regions import cell_updates


def token_state_shape(max_num_seqs: int, vocab_size: int) -> tuple[int, int]:
    """In 32-bit words: two rows for each slot, and for the slot of padding."""
    return 2 * (max_num_seqs + 1), vocab_size


def edit_flags(sampling: SamplingParams) -> int:
    """Which rows of the token state a request needs; 0 if it needs none."""
    if sampling.logit_bias or sampling.allowed_token_ids:
        return rt.HAS_COUNTS | rt.HAS_BIAS
    penalised = sampling.presence_penalty or sampling.frequency_penalty
    needed = penalised or sampling.repetition_penalty != 1 or sampling.min_tokens
    return rt.HAS_COUNTS if needed else 0


def initial_state(seq: NewSequence, vocab_size: int) -> tuple[array[int], array[int]]:
    """The entries for `Ops.fill_rows`, and those for the `Ops.scatter` after it."""
    sampling, row = seq.sampling, 2 * seq.slot
    prompt = seq.tokens[: seq.prompt_length] if sampling.repetition_penalty != 1 else ()
    # An image's placeholder may lie outside the vocabulary.
    words = dict.fromkeys((token for token in set(prompt) if token < vocab_size), rt.IN_PROMPT)
    for token, count in Counter(seq.tokens[seq.prompt_length :]).items():
        words[token] = words.get(token, 0) + count * rt.ONE_COUNT
    for token in seq.stop_tokens if sampling.min_tokens else ():
        if token < vocab_size:
            words[token] = words.get(token, 0) | rt.IS_STOP_TOKEN
    fills = array("i", [row, 0])
    cells = cell_updates(row, array("i", words), array("i", words.values()))
    if edit_flags(sampling) & rt.HAS_BIAS:
        bias, allowed = sampling.logit_bias, sampling.allowed_token_ids
        tokens, values = array("i", bias), _bits(list(bias.values()))
        if allowed:  # They are sorted, and may be most of the vocabulary.
            tokens, values = array("i", allowed), array("i", [0]) * len(allowed)
            for token, value in bias.items():
                if (place := bisect_left(allowed, token)) < len(allowed) and allowed[
                    place
                ] == token:
                    values[place] = _bits([value])[0]
        fills.extend((row + 1, *_bits([-math.inf if allowed else 0.0])))
        cells += cell_updates(row + 1, tokens, values)
    return fills, cells


def _bits(values: list[float]) -> array[int]:
    return array("i", array("f", values).tobytes())
