# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Split-K: several programs share the inputs of one tile of outputs, so that few rows fill a card.

Each stores its sum and counts itself in `LinearWeight.arrivals`. The last to arrive adds the sums
in a fixed order, so that timing changes no result, and sets the count back to zero.
"""

import triton
import triton.language as tl

from ...types import LinearWeight


def split_inputs(matrix: LinearWeight, tiles: int, wanted: int, block: int) -> tuple[int, int]:
    """At most `wanted` splits, and the inputs of each, which are whole blocks."""
    if matrix.arrivals is None or tiles > len(matrix.arrivals):
        wanted = 1
    share = triton.cdiv(matrix.in_features, max(wanted, 1) * block) * block
    return triton.cdiv(matrix.in_features, share), share


@triton.jit
def part_slots(parts, tile, splits, BLOCK_OUTPUTS: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """Where the first split's `[outputs, rows]` sum goes. `parts` has room for every program's."""
    places = (
        tl.arange(0, BLOCK_ROWS)[None, :] * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    )
    return parts + tile * splits * (BLOCK_OUTPUTS * BLOCK_ROWS) + places


@triton.jit
def hand_in(total, slots, live, arrivals, split, splits):
    """Store this program's sum, and say whether it was the tile's last."""
    tl.store(slots + split * total.numel, total, mask=live)
    tl.debug_barrier()
    return tl.atomic_add(arrivals, 1, sem="acq_rel") == splits - 1


@triton.jit
def sum_parts(slots, live, arrivals, splits, MOST_SPLITS: tl.constexpr):
    tl.store(arrivals, 0)
    total = tl.zeros(slots.shape, tl.float32)
    for split in tl.static_range(MOST_SPLITS):
        mask = tl.where(live, splits, 0) > split
        total += tl.load(slots + split * slots.numel, mask=mask, other=0.0, cache_modifier=".cg")
    return total
