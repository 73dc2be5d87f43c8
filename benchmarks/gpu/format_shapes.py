"""Calls of the kernels for each format of weights, and for adapters, with random values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inproc_llm.engine.ops.cuda.random_adapters import random_slots
from inproc_llm.engine.ops.formats import E2M1, QuantFormat
from inproc_llm.engine.ops.quantization import EXPONENT_BIAS, QuantizedRows
from inproc_llm.engine.ops.types import Experts, LinearWeight

Calls = Iterator[tuple[str, tuple[Any, ...]]]

_HALF, _BYTE = torch.float16, torch.int8
# Like NF4's, they are unevenly spaced and no shorter float holds them.
_LEVELS = tuple(torch.linspace(-1.2, 1.3, 16).tan().div(3.7).tolist())
FORMATS = {
    "AWQ": QuantFormat("int", 4, 128, _HALF, "zero_point"),
    "FP8": QuantFormat("e4m3", 8, 128),
    "NF4": QuantFormat("table", 4, 64, table=_LEVELS),
    "NVFP4": QuantFormat("table", 4, 16, torch.float8_e4m3fn, None, torch.float32, E2M1),
    "Q4_0": QuantFormat("int", 4, 32, _HALF),
    "Q5_1": QuantFormat("int", 5, 32, _HALF, "minimum"),
    "Q8_0": QuantFormat("int", 8, 32, _HALF),
    "Q4_K": QuantFormat("int", 4, 32, _BYTE, "minimum", _HALF),
    "Q6_K": QuantFormat("int", 6, 16, _BYTE, None, _HALF),
}
"""Between them, they have each kind of code, of scale and of offset."""
EXPERT_FORMATS = ("AWQ", "FP8", "Q4_K")
PRODUCT_ROWS = (1, 32, 64, 2048)
"""One for each tiling."""


class Sizes(NamedTuple):
    hidden: int
    mlp: int
    qkv: tuple[int, int, int]
    experts: tuple[int, int, int, int]
    """How many there are, how many a row uses, their inputs and their width."""


REAL_SIZES = Sizes(2560, 9728, (4096, 1024, 1024), (128, 8, 2048, 768))
"""Qwen3-4B's layer, and the experts of Qwen3-30B-A3B."""
TINY_SIZES = Sizes(32, 64, (32, 16, 16), (2, 1, 32, 32))


def random_matrix(
    format: QuantFormat, outputs: int, inputs: int, device: torch.device
) -> LinearWeight:
    """Any codes, with scales that give the products of unit inputs a size of about one."""
    rows = QuantizedRows.empty(format, outputs, inputs, device)
    arrivals = torch.zeros(1024, dtype=torch.int32, device=device)
    matrix = LinearWeight(rows.codes, None, outputs, inputs, format, rows.scales, arrivals)
    if device.type == "meta":
        return matrix
    codes = rows.codes.view(torch.uint8).random_()
    if format.kind == "e4m3":
        codes.masked_fill_(codes & 127 == 127, 0)  # Which would be NaN.
    size = inputs**-0.5 / {"int": 2**format.bits / 3, "table": 2, "e4m3": 100}[format.kind]
    groups, offsets, blocks, block_offsets = rows.scales
    group_size = size if blocks is None else 32
    _draw(groups, group_size)
    _draw(blocks, size / 32)
    _draw(block_offsets, size * 2**format.bits / 64)
    if format.offset == "zero_point":
        offsets.random_(2**format.bits)
    else:
        _draw(offsets, group_size * (2**format.bits / 2 if blocks is None else 1))
    return matrix


def _draw(scales: Tensor | None, size: float) -> None:
    if scales is not None:
        values = torch.empty(scales.shape, device=scales.device).uniform_(size / 4, 2 * size)
        if scales.dtype == torch.uint8:
            scales.copy_(values.log2() + EXPONENT_BIAS)
        else:
            scales.copy_(values * torch.randn_like(values).sign())


def format_calls(
    format: QuantFormat, sizes: Sizes, rows: int, dtype: torch.dtype, device: torch.device
) -> Calls:
    """The gate and up projections. For one row, also the down projection and an embedding."""
    gate_up = random_matrix(format, 2 * sizes.mlp, sizes.hidden, device)
    x, inner = (torch.randn(rows, n, dtype=dtype, device=device) for n in (sizes.hidden, sizes.mlp))
    yield "linear", (x, gate_up)
    if rows == 1:
        yield "linear", (inner, random_matrix(format, sizes.hidden, sizes.mlp, device))
        token_ids = torch.randint(2 * sizes.mlp, (rows,), dtype=torch.int32, device=device)
        yield "read_rows", (torch.empty_like(x), gate_up, token_ids)


def expert_calls(
    format: QuantFormat, sizes: Sizes, rows: int, dtype: torch.dtype, device: torch.device
) -> Calls:
    count, top_k, hidden, width = sizes.experts
    stacks = (
        random_matrix(format, count * outputs, inputs, device)
        for outputs, inputs in ((2 * width, hidden), (hidden, width))
    )
    x, logits = (torch.randn(rows, n, dtype=dtype, device=device) for n in (hidden, count))
    yield "fused_moe", (x, logits, Experts(count, top_k, True, *stacks))


def adapter_calls(
    rank: int, sizes: Sizes, rows: int, dtype: torch.dtype, device: torch.device
) -> Calls:
    """QKV and the down projection, whose rows take turns at eight adapters and the base."""
    slot_of = [(row + 1) % 9 - 1 for row in range(rows)]
    for inputs, widths in ((sizes.hidden, sizes.qkv), (sizes.mlp, (sizes.hidden,))):
        y, x = (torch.randn(rows, n, dtype=dtype, device=device) for n in (sum(widths), inputs))
        slots = random_slots([[rank] * len(widths)] * 8, rank, slot_of, x, widths)
        yield "lora_add", (y, x, slots, 1, widths)


def order_calls(sizes: Sizes, rows: int, dtype: torch.dtype, device: torch.device) -> Calls:
    """Act-order's gather."""
    order = torch.randperm(sizes.mlp, dtype=torch.int32, device=device)
    yield "gather_columns", (torch.randn(rows, sizes.mlp, dtype=dtype, device=device), order)


def all_calls(
    sizes: Sizes, steps: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    """Each call with a title, for steps of so many rows."""
    for rows in steps:
        given = (sizes, rows, dtype, device)
        groups = [(name, format_calls(format, *given)) for name, format in FORMATS.items()]
        if rows in (steps[0], steps[-1]):
            groups += [(name, expert_calls(FORMATS[name], *given)) for name in EXPERT_FORMATS]
        groups += [("rank 16", adapter_calls(16, *given)), ("act-order", order_calls(*given))]
        for title, calls in groups:
            for name, arguments in calls:
                yield (
                    f"{title} {name} of {_width(name, arguments):,}, {rows:,} rows",
                    name,
                    arguments,
                )


def _width(name: str, arguments: tuple[Any, ...]) -> int:
    return int(arguments[1 if name == "lora_add" else 0].shape[1])
