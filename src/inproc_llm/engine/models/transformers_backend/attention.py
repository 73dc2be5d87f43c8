"""Our paged attention behind transformers' `AttentionInterface`.

`AttentionTracer` first records each attention call of one forward pass. Sliding windows are read
from the masks that the model asks for, since those are what its own attention obeys: some families
never pass `sliding_window`.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ...limits import PAGE_SIZE
from ...ops import Ops
from ...ops.types import AttentionParams, ForwardBatch
from ..base import CacheSpec
from ..placement import using

PAGED, TRACE = "inproc_llm", "inproc_llm_trace"
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window"}
_IRRELEVANT = {"dropout", "position_ids", "cache_position", "is_causal", "return_dict"}

Handler = Callable[[nn.Module, Tensor, Tensor, Tensor, Any, Mapping[str, Any]], Tensor]


class AttentionHook:
    """Routes one model's attention calls to the current handler.

    It is stored on every module, since not every family forwards keyword arguments to attention.
    """

    def __init__(self, model: nn.Module) -> None:
        self.handler: Handler | None = None
        for module in model.modules():
            vars(module)["inproc_llm_attention_hook"] = self
        # The functions hold no state and only our names reach them, so this may be repeated.
        AttentionInterface.register(PAGED, _attend)
        AttentionInterface.register(TRACE, _attend)
        AttentionMaskInterface.register(TRACE, MaskRule)

    @contextlib.contextmanager
    def installed(self, handler: Handler) -> Iterator[None]:
        self.handler = handler
        try:
            yield
        finally:
            self.handler = None


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
) -> tuple[Tensor, None]:
    """Takes `[1, heads, num_tokens, head_dim]`, and returns `[1, num_tokens, heads, head_dim]`."""
    handler = module.inproc_llm_attention_hook.handler
    return handler(module, query, key, value, attention_mask, keywords), None


class MaskRule:
    """Stands in for the attention mask during tracing, and keeps the function that defines it."""

    def __init__(self, mask_function: Callable[..., Tensor], **details: Any) -> None:
        self._allows = mask_function

    def window(self, context: int) -> int:
        """How far back a token sees, or 0 if all the way."""
        keys = torch.arange(context, device="cpu")
        zero, last = keys[0], keys[-1]
        window = int(self._allows(zero, zero, last, keys).expand(context).sum())
        for query in (zero, keys[context // 3], keys[-2], last):
            expected = (keys <= query) & (keys > query - window)
            if not (self._allows(zero, zero, query, keys) == expected).all():
                raise NotImplementedError("its mask is neither causal nor a sliding window")
        return 0 if window == context else window


@dataclass(frozen=True)
class Call:
    """One attention call of a forward pass."""

    ops: Ops
    heads: AttentionParams
    cache_index: int
    """The index of its tensor in the KV cache."""
    reuses_cache: bool
    """Whether its keys and values are an earlier layer's."""


class AttentionTracer:
    """A handler that records each call, and refuses any that our attention would get wrong."""

    def __init__(self, ops: Mapping[torch.device, Ops], context: int) -> None:
        self.calls: list[Call] = []
        self.cache_specs: list[CacheSpec] = []
        self._ops, self._context = ops, context
        self._cached: list[tuple[Tensor, Tensor]] = []
        self._windows: dict[MaskRule, int] = {}

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        keywords: Mapping[str, Any],
    ) -> Tensor:
        given = {name for name, set_to in keywords.items() if not _is_off(set_to)}
        if unknown := given - _UNDERSTOOD - _IRRELEVANT:
            raise NotImplementedError(f"its attention takes {', '.join(sorted(unknown))}")
        if not isinstance(mask, MaskRule):
            raise NotImplementedError("it builds its own attention mask")
        if key.shape[2] != query.shape[2] or value.shape[-1] > key.shape[-1]:
            raise NotImplementedError("its keys or values have an unusual shape")
        if mask not in self._windows:
            self._windows[mask] = mask.window(self._context)
        size = query.shape[-1]
        scale, soft_cap = keywords.get("scaling") or size**-0.5, keywords.get("softcap") or 0
        heads = AttentionParams(
            query.shape[1], key.shape[1], size, float(scale), self._windows[mask], float(soft_cap)
        )
        ops = self._ops[query.device]
        spec = CacheSpec(ops.page_shape(heads), ops.dtype, ops.device, window=heads.window)
        earlier = [
            index
            for index, (old_key, old_value) in enumerate(self._cached)
            if old_key is key and old_value is value and self.cache_specs[index] == spec
        ]
        self.calls.append(
            Call(ops, heads, earlier[0] if earlier else len(self.cache_specs), bool(earlier))
        )
        if not earlier:
            self.cache_specs.append(spec)
            self._cached.append((key, value))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1])


def _is_off(setting: Any) -> bool:
    return setting is None or setting is False


class PagedAttentionHandler:
    """A handler that runs the traced calls, in order, with paged attention on one batch."""

    def __init__(self, calls: Sequence[Call], batch: ForwardBatch, cache: Sequence[Tensor]) -> None:
        self._calls, self._cache = iter(calls), cache
        self._batch = batch
        self._copies = {batch.slot_mapping.device: batch}

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        keywords: Mapping[str, Any],
    ) -> Tensor:
        call = next(self._calls)
        ops, heads, cache = call.ops, call.heads, self._cache[call.cache_index]
        if ops.device not in self._copies:
            self._copies[ops.device] = _copy_to(self._batch, ops.device)
        batch = self._copies[ops.device].for_window(heads.window)
        # A window that covers the context is traced as none, so the layer is asked for its own.
        kinds = ("all", "sliding") if keywords.get("sliding_window") else ("all",)
        if (images := self._batch.images) is not None and images.two_way in kinds:
            batch = dataclasses.replace(batch, ahead=images.ahead.to(ops.device))
        if (sinks := keywords.get("s_aux")) is not None:
            heads = dataclasses.replace(heads, sinks=sinks.to(ops.activation_dtype))
        value_size = value.shape[-1]
        if value_size < heads.head_dim:
            value = F.pad(value, (0, heads.head_dim - value_size))
        inputs = [query] if call.reuses_cache else [query, key, value]
        rows = torch.cat([tensor[0].transpose(0, 1).to(ops.device) for tensor in inputs], dim=1)
        rows = rows.to(ops.activation_dtype).flatten(1).contiguous()
        with using(ops.device):
            if not call.reuses_cache:
                rows = ops.rotate_and_cache(rows, None, None, heads, cache, batch.slot_mapping)
            result = ops.attention(rows, heads, cache, batch)
        result = result.view(1, -1, heads.query_heads, heads.head_dim)[..., :value_size]
        return result.to(query.dtype).contiguous()


def _copy_to(batch: ForwardBatch, device: torch.device) -> ForwardBatch:
    # The page table has room for every sequence at full length, and little of it is in use.
    used = int((batch.kv_indptr + batch.seq_lens // PAGE_SIZE + 1).max())
    fields = vars(batch) | {"kv_indices": batch.kv_indices[:used]}
    copies: dict[str, Any] = {
        name: x.to(device) for name, x in fields.items() if isinstance(x, Tensor)
    }
    return ForwardBatch(**copies, windowed=batch.windowed and _copy_to(batch.windowed, device))
