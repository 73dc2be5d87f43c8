# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""An image's vectors in the place of its placeholders, and rotary positions in three parts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .chain import chaining, wait_for_inputs
from .common import OPTIONS, load_wide

_COLUMNS = 1024


def place_rows(x: Tensor, vectors: Tensor, chosen: Tensor, add: bool) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    _place_kernel[rows, triton.cdiv(width, _COLUMNS)](
        x, vectors, chosen, out, add, width, _COLUMNS, **chaining(), **OPTIONS
    )
    return out


@triton.jit
def _place_kernel(
    x, vectors, chosen, out,
    ADD: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = row * WIDTH + columns
    values = load_wide(x + places, inside)
    if tl.load(chosen + row) != 0:
        vector = load_wide(vectors + places, inside)
        values = values + vector if ADD else vector
    tl.store(out + places, values, mask=inside)


def mrope_cos_sin(
    positions: Tensor, offsets: Tensor, axes: Tensor, frequencies: Tensor, scale: float
) -> Tensor:
    """The cosines and sines are torch's, as in `rope_cos_sin`: Triton's may round otherwise."""
    rows, pairs = len(positions), len(frequencies)
    angles = frequencies.new_empty(rows, pairs, dtype=torch.float32)
    _angles_kernel[(rows,)](
        *(positions, offsets, axes, frequencies, angles),
        *(offsets.shape[1], pairs, triton.next_power_of_2(pairs)),
        num_warps=1,
        **OPTIONS,
    )
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale


@triton.jit
def _angles_kernel(
    positions, offsets, axes, frequencies, angles,
    PARTS: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, pair = tl.program_id(0), tl.arange(0, BLOCK)
    inside = pair < PAIRS
    axis = tl.load(axes + pair, mask=inside, other=0)
    position = tl.load(positions + row) + tl.load(offsets + row * PARTS + axis)
    angle = position.to(tl.float32) * load_wide(frequencies + pair, inside)
    tl.store(angles + row * PAIRS + pair, angle, mask=inside)
