# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Norms, gates and activations: one pass over each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...types import Norm
from .chain import chaining, wait_for_inputs
from .common import OPTIONS, load_wide, silu

_COLUMNS = 1024


def add_rms_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    _norm(x, residual, None, norm, out, total)
    return out, total


def gated_rms_norm(x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
    out = torch.empty_like(x)
    _norm(x, None, gate, norm, out, out)
    return out


def _norm(
    x: Tensor, residual: Tensor | None, gate: Tensor | None, norm: Norm, out: Tensor, total: Tensor
) -> None:
    width = len(norm.weight)
    block = triton.next_power_of_2(width)
    _norm_kernel[(x.numel() // width,)](
        *(x, residual, gate, norm.weight, out, total),
        *(width, norm.eps, norm.offset, block),
        num_warps=min(max(block // 256, 1), 16),
        **chaining(),
        **OPTIONS,
    )


@triton.jit
def _norm_kernel(
    x, residual, gate, weight, out, total,
    WIDTH: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(CHAINED)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = load_wide(x + places, inside)
    scales = load_wide(weight + columns, inside) + OFFSET
    if residual is not None:
        rounded = (values + load_wide(residual + places, inside)).to(total.dtype.element_ty)
        tl.store(total + places, rounded, mask=inside)
        values = rounded.to(tl.float32)
    if gate is not None:
        scales *= silu(load_wide(gate + places, inside))
    values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + EPS)
    tl.store(out + places, values * scales, mask=inside)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _activation_kernel[rows, triton.cdiv(width, _COLUMNS)](
        gate_up, out, width, _COLUMNS, **chaining(), **OPTIONS
    )
    return out


@triton.jit
def _activation_kernel(
    gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    wait_for_inputs(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = gate_up + row * 2 * WIDTH + columns
    values = silu(load_wide(gates, inside)) * load_wide(gates + WIDTH, inside)
    tl.store(out + row * WIDTH + columns, values, mask=inside)


def sigmoid_gate(x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    _gate_kernel[rows, triton.cdiv(width, _COLUMNS)](
        x, gate, addend, out, width, gate.shape[1] == 1, _COLUMNS, **chaining(), **OPTIONS
    )
    return out


@triton.jit
def _gate_kernel(
    x, gate, addend, out,
    WIDTH: tl.constexpr, ONE_GATE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = row * WIDTH + columns
    values = load_wide(x + places, inside)
    if ONE_GATE:
        values *= tl.sigmoid(tl.load(gate + row).to(tl.float32))
    else:
        values *= tl.sigmoid(load_wide(gate + places, inside))
    if addend is not None:
        values += load_wide(addend + places, inside)
    tl.store(out + places, values, mask=inside)
