"""Each kernel at real models' shapes: against its reference operation, and against the clock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch

from inproc_llm.engine.ops.cuda import kernels
from inproc_llm.engine.ops.cuda.self_test import PlainOps, disagreement
from inproc_llm.engine.ops.cuda.step_trials import random_batch
from inproc_llm.engine.ops.cuda.stream import CudaCapturer
from inproc_llm.engine.ops.types import AttentionParams

from ..report import Figures
from .format_shapes import PRODUCT_ROWS, REAL_SIZES, TINY_SIZES, all_calls
from .image_shapes import IMAGE_SHAPES, TINY_IMAGE_SHAPE, image_calls
from .machine import best_seconds
from .plan import Checks, Context
from .shapes import SHAPES, TINY_SHAPE, calls

_DTYPE = torch.bfloat16
# Rows in the step, and the tokens before each.
_STEPS = ((1, 500), (1, 30_000), (256, 500), (2048, 500))
_TINY_STEPS = ((2, 20),)
_IMAGE_ROWS, _TINY_IMAGE_ROWS = (8, 300, 2048), (3,)
_LAUNCHES = 20


def _each_call(context: Context) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    on_card, device = context.scale.on_card, torch.device(context.scale.device)
    torch.manual_seed(0)
    seen: Counter[str] = Counter()
    for model, shape in (SHAPES if on_card else {"tiny": TINY_SHAPE}).items():
        for rows, past in _STEPS if on_card else _TINY_STEPS:
            for name, arguments in calls(shape, rows, _DTYPE, device, past):
                matrix = getattr(arguments[-1], "down", arguments[-1])
                kind = f" {matrix.format or 'dense'}" if hasattr(matrix, "format") else ""
                if name == "attention":
                    yield f"{model} attention, {rows:,} rows after {past:,}", name, arguments
                elif past != 30_000:
                    title = f"{model}{kind} {name}, {rows:,} rows"
                    seen[title] += 1
                    yield (
                        title + (f", form {seen[title]}" if seen[title] > 1 else ""),
                        name,
                        arguments,
                    )


def _each_image_call(context: Context) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    on_card, device = context.scale.on_card, torch.device(context.scale.device)
    torch.manual_seed(0)
    for model, shape in (IMAGE_SHAPES if on_card else {"tiny": TINY_IMAGE_SHAPE}).items():
        for rows in _IMAGE_ROWS if on_card else _TINY_IMAGE_ROWS:
            for name, arguments in image_calls(shape, rows, _DTYPE, device, 500 if on_card else 20):
                form = ", adding" if arguments[-1] is True else ""
                if name == "attention":
                    form = ", with a window" if arguments[1].window else ""
                yield f"{model} {name} for images{form}, {rows:,} rows", name, arguments


def _each_format_call(context: Context) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    torch.manual_seed(0)
    sizes, steps = (REAL_SIZES, PRODUCT_ROWS) if context.scale.on_card else (TINY_SIZES, (1,))
    return all_calls(sizes, steps, _DTYPE, torch.device(context.scale.device))


def compare(context: Context) -> Checks:
    device = torch.device(context.scale.device)
    for title, name, arguments in chain(_each_call(context), _each_image_call(context)):
        yield title, partial(_check, device, name, arguments)
    yield "offsets past 32 bits", partial(_check_far_page, device)


def compare_formats(context: Context) -> Checks:
    """A part of its own, so that its many kernels are compiled beside the others."""
    for title, name, arguments in _each_format_call(context):
        yield title, partial(_check, torch.device(context.scale.device), name, arguments)


def _check(device: torch.device, name: str, arguments: tuple[Any, ...]) -> None:
    reference = getattr(PlainOps(device, _DTYPE), name)
    fault = disagreement(getattr(kernels, name), reference, arguments)
    assert fault is None, fault


def _check_far_page(device: torch.device) -> None:
    """With one key, attention returns its value."""
    heads, page = AttentionParams(32, 8, 128, 0.1), 2**16 + 1
    cache = torch.empty(page + 1, 2, 8, 16, 128, dtype=_DTYPE, device=device)
    batch = random_batch([(0, 1)], 1, device)
    batch.kv_indices[0], batch.slot_mapping[0] = page, page * 16
    qkv = torch.randn(1, 48 * 128, device=device).to(_DTYPE)
    qkv[:, : 32 * 128] = 0  # So that the key's weight is exactly 1, however products are rounded.
    queries = kernels.rotate_and_cache(qkv, None, None, heads, cache, batch.slot_mapping)
    values = qkv.view(48, 128)[40:]
    assert cache[page, 1, :, 0].equal(values)
    assert kernels.attention(queries, heads, cache, batch).view(32, 128)[::4].equal(values)


def measure(context: Context) -> Checks:
    """Launched from a graph, as in a step. Inputs that fit in the card's L2 cache stay there."""

    def check(title: str, launch: Callable[[], object]) -> Figures:
        seconds = best_seconds(launch, repeats=1)
        if context.scale.on_card:
            capturer = CudaCapturer(torch.device("cuda", torch.cuda.current_device()))
            graph = capturer.capture(partial(_repeat, launch))
            seconds = best_seconds(graph, repeats=3) / _LAUNCHES
        return {f"{title} (microseconds)": seconds * 1e6}

    every_call = chain(_each_call(context), _each_image_call(context), _each_format_call(context))
    for title, name, arguments in every_call:
        yield title, partial(check, title, partial(getattr(kernels, name), *arguments))
        torch.cuda.empty_cache()


def _repeat(launch: Callable[[], object]) -> None:
    for _ in range(_LAUNCHES):
        launch()
