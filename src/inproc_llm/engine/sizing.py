"""Turns the user's settings and the memory at hand into the engine's sizes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import torch

from ..errors import InvalidRequestError, ModelLoadError
from ..settings import Settings
from .geometry import PAGE_SIZE, StepLimits, pages_for
from .memory import available_bytes, format_bytes
from .models.model import Model

# Slots are numbered in 32 bits.
_MAX_PAGES = 2**31 // PAGE_SIZE - 2
_DRAFT_OUTPUTS = 256


@dataclass(frozen=True)
class _DeviceDefaults:
    batch_tokens: int
    cache_share: float
    """Of free memory, the most that the cache may grow to. The rest is for activations."""
    idle_share: float
    """Of that ceiling, how much may be taken only to keep finished requests' prefixes."""


_CPU = _DeviceDefaults(batch_tokens=512, cache_share=0.5, idle_share=1 / 32)
_ACCELERATOR = _DeviceDefaults(batch_tokens=4096, cache_share=0.8, idle_share=1 / 8)


@dataclass(frozen=True)
class Sizes:
    step: StepLimits
    max_context: int
    """The model's or the user's limit. `step.context` is lower if the cache is smaller."""
    max_pages: int
    idle_pages: int


def choose_sizes(model: Model, native_context: int, settings: Settings) -> Sizes:
    defaults = _CPU if model.ops.device.type == "cpu" else _ACCELERATOR
    context = settings.max_context or native_context
    if context > native_context:
        raise InvalidRequestError(
            f"max_context={context:,} is beyond the model's context of {native_context:,} tokens."
        )
    tokens = settings.max_batch_tokens or defaults.batch_tokens
    sequences = min(settings.max_running, tokens)
    if settings.kv_cache_tokens is None:
        max_pages = _pages_that_fit(model, defaults.cache_share)
        idle_pages = int(max_pages * defaults.idle_share)
    else:
        max_pages = idle_pages = pages_for(settings.kv_cache_tokens)
    if max_pages > (most := _pages_that_fit(model, 1.0)) or max_pages == 0:
        raise ModelLoadError(
            f"There is no room for a KV cache of {max(max_pages, 1) * PAGE_SIZE:,} tokens: the "
            f"{format_bytes(available_bytes(model.ops.device))} of memory that the weights leave "
            f"hold {most * PAGE_SIZE:,}. Free some memory, or lower kv_cache_tokens."
        )
    outputs = min(sequences + _DRAFT_OUTPUTS, tokens)
    step = StepLimits(tokens, sequences, outputs, min(context, max_pages * PAGE_SIZE))
    return Sizes(step, context, max_pages, idle_pages)


def _pages_that_fit(model: Model, share: float) -> int:
    page_bytes: Counter[torch.device] = Counter()
    for part in model.cache_parts:
        if part.per == "page":
            page_bytes[part.device] += part.entry_bytes
    fits = (int(available_bytes(device) * share) // size for device, size in page_bytes.items())
    return max(min([_MAX_PAGES, *fits]), 0)
