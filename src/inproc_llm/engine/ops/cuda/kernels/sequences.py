# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""How a program of a recurrent layer finds its rows in the step's layout."""

import triton
import triton.language as tl
from torch import Tensor

LAYOUT = ["query_start_loc", "seq_lens", "state_indices"]
"""For `do_not_specialize_on_alignment`. In a step these are views at any address, which must not
make it compile another kernel than the trials did."""
_SEQUENCES_AT_ONCE = tl.constexpr(256)


@triton.jit
def load_sequence(query_start_loc, seq_lens, state_indices, sequence):
    """A sequence's first row, number of rows, slot, and number of earlier tokens."""
    start = tl.load(query_start_loc + sequence)
    count = tl.load(query_start_loc + sequence + 1) - start
    slot = tl.load(state_indices + sequence).to(tl.int64)
    return start.to(tl.int64), count, slot, tl.load(seq_lens + sequence) - count


def log_shape(log: Tensor | None) -> tuple[int, ...]:
    """The kernel's `LOG_ROWS` and `LOG_WIDTH`."""
    return (0, 0) if log is None else tuple(log.shape[1:])


def most_chunks(rows: int, sequences: int, short: int, size: int) -> int:
    """How many chunks `find_chunk` can find in a step of this shape."""
    long = min(sequences, rows // (short + 1))
    return (rows - long) // size + long if long else 0


@triton.jit
def find_chunk(query_start_loc, sequences, number, SHORT: tl.constexpr, SIZE: tl.constexpr):
    """The sequence with the step's chunk of this number, and which of its own chunks that is.

    Only sequences of more than `SHORT` rows have chunks, so decodes cost no programs. Past the
    last chunk, the sequence is `sequences`.
    """
    sequence, skipped, seen = 0, 0, 0
    for first in range(0, sequences, _SEQUENCES_AT_ONCE):
        index = first + tl.arange(0, _SEQUENCES_AT_ONCE)
        real = index < sequences
        ends = tl.load(query_start_loc + index + 1, mask=real, other=0)
        counts = ends - tl.load(query_start_loc + index, mask=real, other=0)
        chunks = tl.where(counts > SHORT, tl.cdiv(counts, SIZE), 0)
        before = real & (seen + tl.cumsum(chunks, 0) <= number)
        sequence += tl.sum(before.to(tl.int32), 0)
        skipped += tl.sum(tl.where(before, chunks, 0), 0)
        seen += tl.sum(chunks, 0)
    return sequence, number - skipped
