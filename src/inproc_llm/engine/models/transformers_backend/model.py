"""A transformers model as a `Model`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import Ops
from ...ops.types import ForwardBatch, ImageBatch, LinearWeight
from ..base import CacheSpec
from ..placement import Placement
from ..stored import StoredMatrix
from ..weights import Weights
from .allocator import Allocator
from .attention import (
    PAGED,
    TRACE,
    AttentionHook,
    AttentionTracer,
    Call,
    MaskRule,
    PagedAttentionHandler,
)
from .device_map import placed_modules
from .meta_model import MetaModel
from .model_types import RECORDABLE, TESTED, refusal
from .parity import compare_with_eager
from .weight_names import with_decoder_prefix
from .weight_proxy import WeightProxy


class TransformersModel:
    """Runs transformers' modelling code with our matmuls and paged attention.

    It takes over a `MetaModel`, with empty weights. Fill them, and then call `prepare`.
    """

    def __init__(
        self,
        meta_model: MetaModel,
        placement: Placement,
        ops: Mapping[torch.device, Ops],
        quantize: str | None,
        stored: Mapping[str, StoredMatrix] | None = None,
    ) -> None:
        self._module = module = meta_model.module
        self._config = config = meta_model.config
        self._all_ops = ops
        self._is_tested = meta_model.is_stock and config.model_type in TESTED
        self._decoder = module.get_decoder()
        lm_head = module.get_output_embeddings()
        paths = {part: path for path, part in module.named_modules()}
        if self._decoder is module or lm_head not in paths:
            raise refusal(config, "it does not consist of a decoder and a head")
        self.ops = ops[placement.device_of(paths[lm_head])]
        self.layer_count: int = config.num_hidden_layers
        self.recordable = (
            self.ops.device.type != "cpu"  # There a recording holds only our own operations.
            and len(ops) == 1
            and self._is_tested
            and config.model_type in RECORDABLE
            and all(parameter.ndim < 3 for parameter in module.parameters())
        )
        if len(ops) > 1:
            for path, part in placed_modules(module):
                send = partial(_send_inputs, placement.device_of(path))
                part.register_forward_pre_hook(send, with_kwargs=True)
        meta_model.compute_buffers()
        self.weights = Weights(quantize, stored)
        self.weights.rename = with_decoder_prefix(meta_model.rename, module)
        Allocator(self.weights, placement, ops, self.ops.activation_dtype).allocate(module)
        self._hook = AttentionHook(module)
        self._lm_head = _with_part(module, paths[self._decoder].split("."), _GivenHidden())
        self._calls: Sequence[Call] = ()
        self.cache_specs: Sequence[CacheSpec] = ()
        self.hidden_size = self.vocab_size = 0

    @property
    def embedding(self) -> LinearWeight | None:
        return self._matrix_of(self._module.get_input_embeddings())

    @property
    def lm_head(self) -> LinearWeight | None:
        return self._matrix_of(self._module.get_output_embeddings())

    def prepare(self, context: int) -> None:
        """Learn the model's shapes, and refuse it unless it will run right."""
        try:
            self._trace_attention(context)
            if not self._is_tested:
                compare_with_eager(self, self._eager_logits, context)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except NotImplementedError as error:
            raise refusal(self._config, str(error)) from error
        except Exception as error:  # Whatever the model's own code raises.
            reason = f"its code fails in this engine ({error!r})"
            if MaskRule.__name__ in str(error):
                reason = "it applies its attention mask itself"
            raise refusal(self._config, reason) from error

    def forward(
        self,
        batch: ForwardBatch,
        cache: Sequence[Tensor],
        aux_hidden_states: dict[int, Tensor] | None = None,
    ) -> Tensor:
        with self._hook.installed(PagedAttentionHandler(self._calls, batch, cache)):
            output = self._run_decoder(
                batch.token_ids, batch.positions, bool(aux_hidden_states), batch.images
            )
        if aux_hidden_states:
            aux_hidden_states.update(
                {layer: output.hidden_states[layer][0] for layer in aux_hidden_states}
            )
        return self._as_rows(output.last_hidden_state)

    def logits(self, hidden: Tensor) -> Tensor:
        # Run the whole model without its decoder, since it applies soft caps and logit scales.
        return self._as_rows(self._lm_head(inputs_embeds=hidden[None], use_cache=False).logits)

    def _matrix_of(self, module: Any) -> LinearWeight | None:
        weight = getattr(module, "weight", None)
        return weight.matrix_on(self.ops) if isinstance(weight, WeightProxy) else None

    def _run_decoder(
        self,
        token_ids: Tensor,
        positions: Tensor,
        all_layers: bool,
        images: ImageBatch | None = None,
    ) -> Any:
        ids = token_ids[None].long()
        return self._decoder(
            **({"input_ids": ids} if images is None else self._embed_with(images, ids)),
            position_ids=positions[None].long(),
            use_cache=False,
            **({"output_hidden_states": True} if all_layers else {}),
        )

    def _embed_with(self, images: ImageBatch, ids: Tensor) -> dict[str, Tensor]:
        """The decoder's inputs in place of `input_ids`. Only the text's embeddings are scaled."""
        decoder, is_image, inputs = self._decoder, images.is_image != 0, {}
        if getattr(self._config, "hidden_size_per_layer_input", None):
            # Gemma 4's layers have embeddings of their own, in which an image is padding.
            padded = ids.masked_fill(is_image, self._config.pad_token_id)
            inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(padded, None)
        text = decoder.get_input_embeddings()(ids)
        embeds = torch.where(is_image[:, None].to(text.device), images.vectors[0].to(text), text)
        return {**inputs, "inputs_embeds": embeds}

    def _as_rows(self, output: Tensor) -> Tensor:
        return output[0].to(self.ops.device, self.ops.activation_dtype).contiguous()

    def _trace_attention(self, context: int) -> None:
        tracer = AttentionTracer(self._all_ops, context)
        first = torch.zeros(1, dtype=torch.int32, device=self.ops.device)
        self._config._attn_implementation = TRACE
        with self._hook.installed(tracer):
            hidden = self._as_rows(self._run_decoder(first, first, False).last_hidden_state)
        self._config._attn_implementation = PAGED
        if len(tracer.calls) < self.layer_count:
            raise NotImplementedError(
                f"only {len(tracer.calls)} of its {self.layer_count} layers use transformers' "
                "attention interface"
            )
        self._calls, self.cache_specs = tracer.calls, tracer.cache_specs
        self.hidden_size, self.vocab_size = hidden.shape[1], self.logits(hidden).shape[1]

    def _eager_logits(self, token_ids: Tensor, positions: Tensor | None) -> Tensor:
        self._config._attn_implementation = "eager"
        try:
            given = {} if positions is None else {"position_ids": positions[None]}
            return self._as_rows(self._module(token_ids[None], use_cache=False, **given).logits)
        finally:
            self._config._attn_implementation = PAGED


class _GivenHidden(nn.Module):
    """In the decoder's place: hands its input on as the final hidden states."""

    def forward(self, *args: Any, inputs_embeds: Tensor, **unused: Any) -> _DecoderOutput:
        return _DecoderOutput([inputs_embeds])


class _DecoderOutput(list[Tensor]):
    def __getattr__(self, field: str) -> Tensor | None:
        return self[0] if field == "last_hidden_state" else None


def _with_part(module: Any, path: Sequence[str], part: nn.Module) -> Any:
    """A shallow copy of `module` in which `part` stands at `path`."""
    if not path:
        return part
    changed = copy.copy(module)
    child = _with_part(module._modules[path[0]], path[1:], part)
    changed._modules = module._modules | {path[0]: child}
    return changed


def _send_inputs(
    device: torch.device, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    return _send(args, device), {name: _send(value, device) for name, value in keywords.items()}


def _send(value: Any, device: torch.device) -> Any:
    # Not accelerate's `send_to_device`, which copies the dicts that layers share keys through.
    if type(value) is tuple:
        return tuple(_send(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value
