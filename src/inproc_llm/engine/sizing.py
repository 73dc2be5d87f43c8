"""Chooses the engine's sizes from the settings and the free memory, and checks requests by them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ..errors import ContextLengthError, InvalidRequestError, ModelLoadError
from ..settings import Settings
from .limits import PAGE_SIZE, CacheLimits, PoolSize, StepLimits, pages_for
from .memory import available_bytes, format_bytes
from .models.base import CacheSpec, Model, Network, is_hybrid, widest_window
from .ops.request_table import MAX_DRAFT
from .runner.token_state import token_state_shape
from .types import EngineRequest

# A token's position in the KV cache must fit in an int32.
_MAX_PAGES = 2**31 // PAGE_SIZE - 2
_DRAFT_OUTPUTS = 256
_STATE_SHARE = 0.5
"""Of the cache's memory, the most that recurrent state may take."""
_SAVED_SHARE = 1 / 8
"""Of the pages' memory, what saved recurrent states get, within these two counts."""
_FEWEST_SAVED, _MOST_SAVED = 4, 512
_MOST_PAGES_FOR_A_WINDOW_PAGE = 7
"""If every layer has a window, full pages only name the prefixes, and memory sets no limit."""
_SAMPLING_SHARE = 0.5
"""Of free memory, the most that is set aside for sampling. With less, steps shrink to fit."""


@dataclass(frozen=True)
class _DeviceDefaults:
    batch_tokens: int
    cache_share: float
    """Of free memory, the most that the cache may grow to. The rest is for activations."""
    idle_share: float
    """Of that ceiling, how much may be taken only to keep finished requests' prefixes."""
    prefix_share: float
    """Past this much of that ceiling, the cache grows only for live requests."""


_CPU = _DeviceDefaults(batch_tokens=512, cache_share=0.5, idle_share=1 / 32, prefix_share=1)
_ACCELERATOR = _DeviceDefaults(
    batch_tokens=4096, cache_share=0.8, idle_share=1 / 8, prefix_share=1 / 3
)


@dataclass(frozen=True)
class Sizes:
    step: StepLimits
    max_context: int
    """The model's or the user's limit. `step.max_model_len` is lower if the cache is smaller."""
    cache: CacheLimits

    @property
    def max_pages(self) -> int:
        return self.cache.pages.ceiling


def choose_sizes(
    model: Model, native_context: int, settings: Settings, draft_model: Network | None = None
) -> Sizes:
    specs = [*model.cache_specs, *(draft_model.cache_specs if draft_model else ())]
    defaults = _CPU if model.ops.device.type == "cpu" else _ACCELERATOR
    context = settings.max_context or native_context
    tokens = settings.max_batch_tokens or defaults.batch_tokens
    room = {spec.device: available_bytes(spec.device) for spec in specs}
    # On the host these buffers cost only what is touched, and half of the memory is left anyway.
    set_aside = 0
    if defaults is _ACCELERATOR and (device := model.ops.device) in room:
        needed = _sampling_bytes(model, draft_model, min(settings.max_running, tokens), tokens)
        set_aside = min(needed, int(room[device] * _SAMPLING_SHARE))
        room[device] -= set_aside
    # Recurrent state is kept for each running sequence, so memory limits how many may run.
    slots = _entries_that_fit(specs, "slot", room, defaults.cache_share * _STATE_SHARE)
    sequences = min(settings.max_running, tokens, max(slots, 1))
    for spec in specs:
        if spec.per == "slot":
            room[spec.device] -= (sequences + 1) * spec.entry_bytes
    if settings.kv_cache_tokens is None:
        max_pages = _entries_that_fit(specs, "page", room, defaults.cache_share)
    else:
        max_pages = pages_for(settings.kv_cache_tokens)
        if set_aside:  # The user's size is refused only if it cannot fit at all.
            room[model.ops.device] += set_aside
    if max_pages > (most := _entries_that_fit(specs, "page", room, 1.0)) or max_pages == 0:
        raise ModelLoadError(
            f"There is no room for a KV cache of {max(max_pages, 1) * PAGE_SIZE:,} tokens: the "
            f"{format_bytes(max(min(room.values()), 0))} of memory that the weights leave "
            f"hold {most * PAGE_SIZE:,}. Free some memory, or lower kv_cache_tokens."
        )
    fixed = settings.kv_cache_tokens is not None
    shares = (1.0, 1.0) if fixed else (defaults.idle_share, defaults.prefix_share)
    cache = CacheLimits(_pool_size(max_pages, *shares))
    if is_hybrid(model):
        saved, max_pages = _share_with_saved_states(specs, room, max_pages, fixed)
        cache = CacheLimits(_pool_size(max_pages, *shares), saved_states=saved)
    elif 1 < (window := widest_window(model)) < min(context, max_pages * PAGE_SIZE):
        window_pages = _window_pool_size(window, sequences, tokens, cache.pages)
        if not fixed:
            max_pages = _pages_beside_windows(model, specs, max_pages, window_pages.ceiling)
        cache = CacheLimits(_pool_size(max_pages, *shares), window, window_pages)
    outputs = min(sequences + _DRAFT_OUTPUTS, tokens)
    step = StepLimits(tokens, sequences, outputs, min(context, max_pages * PAGE_SIZE))
    return Sizes(step, context, cache)


def _pool_size(pages: int, idle_share: float, prefix_share: float) -> PoolSize:
    return PoolSize(pages, int(pages * idle_share), int(pages * prefix_share))


def _share_with_saved_states(
    specs: Sequence[CacheSpec], room: Mapping[torch.device, int], pages: int, fixed: bool
) -> tuple[int, int]:
    """How many states may be saved, and how many of `pages` that leaves."""
    page, state = (sum(s.entry_bytes for s in specs if s.per == per) for per in ("page", "slot"))
    wanted = min(max(int(pages * page * _SAVED_SHARE) // state, _FEWEST_SAVED), _MOST_SAVED)
    if fixed:  # They come on top of the user's size, and leave half the rest for activations.
        return min(wanted, (sum(room.values()) - pages * page) // 2 // state), pages
    saved = min(wanted, pages // 2 * page // state)
    return saved, pages - math.ceil(saved * state / max(page, 1))


def _window_pool_size(window: int, sequences: int, tokens: int, whole: PoolSize) -> PoolSize:
    """Enough for all that may run and for the idle allowance, or else as much as `whole`."""
    # A sequence holds its window, two steps' drafts and pages to spare, and a prompt its chunk.
    live = sequences * (pages_for(window + 2 * MAX_DRAFT) + 3) + pages_for(tokens)
    ceiling = min(live + whole.idle_allowance, whole.ceiling)
    return PoolSize(ceiling, whole.idle_allowance, min(whole.prefix_ceiling, ceiling))


def _pages_beside_windows(
    model: Model, specs: Sequence[CacheSpec], pages: int, window_pages: int
) -> int:
    """The other layers' pages, if they get what the window layers do not need of `pages`."""
    windowed, full = Counter[torch.device](), Counter[torch.device]()
    for index, spec in enumerate(specs):
        is_windowed = spec.window and index < len(model.cache_specs)
        (windowed if is_windowed else full)[spec.device] += spec.entry_bytes
    spare = pages - window_pages
    fits = (pages + spare * windowed[device] // size for device, size in full.items())
    return min([pages + spare * _MOST_PAGES_FOR_A_WINDOW_PAGE, _MAX_PAGES, *fits])


def _sampling_bytes(model: Model, draft_model: Network | None, sequences: int, tokens: int) -> int:
    """What grows with the vocabulary: logits, their edited float32 copy, and the token state."""
    rows = min(sequences + _DRAFT_OUTPUTS, tokens)
    size = rows * model.vocab_size * (model.ops.activation_dtype.itemsize + 4)
    size += 4 * math.prod(token_state_shape(sequences, model.vocab_size))
    if draft_model is not None:
        # A head that drafts a block at once keeps as many rows of logits as the target.
        size += rows * draft_model.vocab_size * draft_model.ops.activation_dtype.itemsize
    return size


def _entries_that_fit(
    specs: Sequence[CacheSpec], per: str, room: Mapping[torch.device, int], share: float
) -> int:
    """How many pages or slots fit in a share of each device's room."""
    entry_bytes: Counter[torch.device] = Counter()
    for spec in specs:
        if spec.per == per:
            entry_bytes[spec.device] += spec.entry_bytes
    fits = (int(room[device] * share) // size for device, size in entry_bytes.items())
    return max(min([_MAX_PAGES, *fits]), 0)


def check_request_fits(request: EngineRequest, sizes: Sizes, layer_count: int) -> None:
    length, sampling = len(request.prompt), request.sampling
    if length == 0:
        raise InvalidRequestError("The prompt is empty: give at least one token.")
    only_scores = sampling.prompt_logprobs is not None and not sampling.hidden_states
    # A reply needs room for a token. A prompt that is only scored never runs its last.
    needed = length + 1 if sampling.max_tokens != 0 else length - only_scores
    if needed > sizes.step.max_model_len:
        # Each sample that may run has recurrent state set aside, which the pages could have.
        has_states = sizes.cache.saved_states is not None
        remedy = "raise kv_cache_tokens" + " or lower max_running" * has_states
        limit = (
            f"the context is {sizes.max_context:,} tokens. Shorten the prompt."
            if needed > sizes.max_context
            else f"the KV cache holds {sizes.step.max_model_len:,} tokens. Shorten the prompt, "
            f"or {remedy}."
        )
        fault = (
            "does not fit" if length > sizes.step.max_model_len else "leaves no room for a reply"
        )
        raise ContextLengthError(f"The prompt has {length:,} tokens and {fault}: {limit}")
    for layer in sampling.hidden_states:
        if not -layer_count - 1 <= layer <= layer_count:
            raise InvalidRequestError(
                f"hidden_states has layer {layer}, but this model's run from 0 (the "
                f"embeddings) to {layer_count}, or back from -1."
            )
