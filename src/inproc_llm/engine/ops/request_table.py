"""The layouts of the int32 tables in which the device keeps the state of running sequences.

`cpu/native/request_table.h` repeats them for the C kernels.
"""

from __future__ import annotations

import struct
from typing import NamedTuple


class SampleRow(NamedTuple):
    """How one row of logits is edited, sampled and reported. Each field is a 32-bit word."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    seed_low: int = 0
    seed_high: int = 0
    position: int = 0
    """Where the sampled token will stand. In the request table, that is the sequence's length."""
    slot: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_length: int = 0
    """Stop tokens are banned at positions below this."""
    flags: int = 0
    num_logprobs: int = -1
    """How many alternatives to report beside the token's own logprob, or -1 for no logprobs."""
    draft_index: int = 0
    """How many draft tokens precede the row. In the request table, how many a speculator made."""

    def pack(self) -> bytes:
        return _SAMPLE_ROW.pack(*self)


_SAMPLE_ROW = struct.Struct("=fffiIIiifffiiii4x")
SAMPLE_ROW_WORDS = _SAMPLE_ROW.size // 4
(
    TEMPERATURE, TOP_P, MIN_P, TOP_K, SEED_LOW, SEED_HIGH, POSITION, SLOT,
    REPETITION_PENALTY, PRESENCE_PENALTY, FREQUENCY_PENALTY, MIN_LENGTH, FLAGS, NUM_LOGPROBS,
    DRAFT_INDEX,
) = range(len(SampleRow._fields))  # fmt: skip

# The bits of `SampleRow.flags`.
HAS_COUNTS, HAS_BIAS, PROCESSED_LOGPROBS = 1, 2, 4

# The request table is `[max_num_seqs + 1, PAGE_TABLE + pages]`, with a row for each slot. A row is
# a `SampleRow`, the sequence's last two tokens, its draft, and its page table. Slot 0 is padding.
PREVIOUS_TOKEN = SAMPLE_ROW_WORDS
LAST_TOKEN = PREVIOUS_TOKEN + 1
DRAFT = LAST_TOKEN + 1
MAX_DRAFT = 64
PAGE_TABLE = DRAFT + MAX_DRAFT

# The token state is `[2 * (max_num_seqs + 1), vocab_size]`. Row `2 * slot + 1` has the bits of each
# token's float32 bias. Row `2 * slot` has, for each token, these two bits and its count in the
# output times `ONE_COUNT`. A row is read only if the slot's flags say that it has one.
IN_PROMPT, IS_STOP_TOKEN, ONE_COUNT = 1, 2, 4

# A step's schedule is `[4, max_num_seqs + 1]`, or wider, with a column for each sequence in the
# step. The first two rows are running totals of the tokens and of the rows of logits, so a column
# that is not in use has none of either.
QUERY_START_LOC, LOGITS_START_LOC, SLOTS, STARTS = range(4)
# In the row `STARTS`, a chunk of a prompt has its first position. Other columns take their tokens
# from the request table: `DECODING` the last token and the draft, and `DRAFTING` the newest two
# tokens, counting those that a speculator has drafted.
DECODING, DRAFTING = -1, -2

# What `Ops.verify` reports in place of a token.
NO_TOKEN, REJECTED = -1, -2

LIST_START = 4
"""A list of updates has its length in word 0, and its entries from this word on."""
