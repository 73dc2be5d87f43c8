"""From a hub id, a folder or a transformers model to a model that can run."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...errors import InvalidRequestError, ModelLoadError, UnsupportedModelError
from ...settings import Settings
from ..lora.merge import OwnAdapter, adopt_adapter
from ..memory import available_bytes, format_bytes
from ..models.base import Model
from ..models.config import QWEN3_5, QWEN3_VL, states_mxfp4
from ..models.decoder import build_decoder, why_not_native
from ..models.placement import (
    Placement,
    dtype_of_matrices,
    resolve_dtype,
    room_for_weights,
    runnable_dtype,
    single_device,
    without_callers_modes,
)
from ..models.stored import StoredMatrix
from ..models.weights import Weights
from ..ops import Ops, select_ops
from ..vision import Vision
from .fingerprint import Digesting
from .head_start import HeadStart
from .info import ModelInfo, ScoreHead, describe, describe_formats
from .kinds import check_score_head, list_score_head, new_score_head
from .sources import ModelSource, open_source
from .vision import VisionPlan
from .wrappers import Unwrapped

if TYPE_CHECKING:
    from ..models.transformers_backend import MetaModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    tokenizer: Any
    info: ModelInfo
    adapter: OwnAdapter | None = None
    vision: Vision | None = None


def load_model(source: Any, settings: Settings, head_start: HeadStart | None = None) -> LoadedModel:
    """Load a model. All checks that need no weights run before the weights are fetched."""
    device, wanted_dtype = single_device(settings), resolve_dtype(settings.dtype)
    with without_callers_modes():
        opened = open_source(source, settings)
        dtype = wanted_dtype or runnable_dtype(opened.stated_dtype)
        # Some configs, such as gpt-oss's, state no dtype. Assume 16 bits until weights are read.
        plan = _Plan(opened, settings, dtype or torch.bfloat16, device)
        tokenizer = opened.tokenizer()
        info = describe(opened.name, opened.folder, opened.config, opened.generation, tokenizer)
        if (settings.max_context or 0) > info.context:
            raise InvalidRequestError(
                f"max_context={settings.max_context:,} is beyond the model's context of "
                f"{info.context:,} tokens."
            )
        vision_plan = VisionPlan(opened, tokenizer, settings)
        plan.check_room()
        try:
            tensors = Unwrapped(opened.tensors(), ModelLoadError)
            matrices = Unwrapped(opened.matrices(), ModelLoadError)
            head = new_score_head(opened.name, opened.config, tensors, matrices)
            found = dtype or dtype_of_matrices(tensors)
            if opened.scheme or matrices or found != (dtype or torch.bfloat16):
                plan = _Plan(opened, settings, found, device, matrices)
                plan.check_room()
            model = plan.build(tensors, head, info.context, head_start or HeadStart())
            vision = vision_plan.build(model.ops)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise ModelLoadError(f"{opened.name} does not fit in memory: {error}") from error
    if settings.graphs == "load" and not model.recordable:
        logger.warning("graphs='load' has no effect: steps of %s cannot be recorded.", info.name)
    if settings.quantize and not model.weights.is_rounded:
        logger.warning(
            "quantize=%r has no effect: every matrix of %s is quantised already.",
            settings.quantize,
            info.name,
        )
    elif settings.quantize == "int4" and matrices and opened.bits > 4:
        logger.warning(
            "quantize='int4' leaves the quantised matrices of %s in their %d bits or more. Load "
            "the unquantised model, or a 4-bit checkpoint.",
            info.name,
            opened.bits,
        )
    if head is not None:
        check_score_head(info.name, head, model.hidden_size)
    info = replace(
        info,
        weight_digests=plan.digests,
        weight_corners=plan.corners,
        quantization=describe_formats(opened.scheme, model.weights.formats),
        generates=plan.has_lm_head and head is None,
        score_head=head,
        why_no_images=vision_plan.why_no_images,
    )
    return LoadedModel(model, tokenizer, info, plan.adapter, vision)


class _Plan:
    """Which code will run the model, and on which devices."""

    def __init__(
        self,
        source: ModelSource,
        settings: Settings,
        dtype: torch.dtype,
        device: torch.device | None,
        matrices: Mapping[str, StoredMatrix] | None = None,
    ) -> None:
        """Without a `device`, the settings' `device_map` decides.

        Until a checkpoint's `matrices` are at hand, they count as quantised at load.
        """
        self._source, self._settings, self._dtype = source, settings, dtype
        self._matrices, self._quantize = matrices or {}, settings.quantize
        if source.scheme and matrices is None:
            self._quantize = "int4" if source.bits < 8 else settings.quantize or "int8"
        self.digests: dict[str, bytes] = {}
        self.corners: dict[str, Tensor | None] = {}
        self.adapter: OwnAdapter | None = None
        self.has_lm_head = True
        self._meta_model: MetaModel | None = None
        """Set if transformers' code will run the model, and not our decoder."""
        self._decoder_bytes = 0
        self._reason = reason = self._try_decoder()
        if device is None and reason is None and self._fits_first_gpu():
            device = torch.device("cuda", 0)
        if reason is not None:
            self._meta_model = self._make_meta_model(reason)
        elif device is None:
            self._reason = "device_map may use several devices."
            try:
                self._meta_model = self._make_meta_model(self._reason)
            except UnsupportedModelError as error:
                raise UnsupportedModelError(
                    f"{source.name} runs on one device only, so device_map cannot spread it. "
                    "Pass `device=`, with quantize='int8' or 'int4' if memory is short."
                ) from error
        self._placement = self._spread() if device is None else Placement({"": device})
        if reason is None and self._placement.only_device is not None:
            self._meta_model = None

    def check_room(self) -> None:
        sizes = {"": self._decoder_bytes} if self._meta_model is None else self._parameter_bytes()
        for device, size in self._placement.totals(sizes).items():
            if size > (room := available_bytes(device)):
                smaller = {None: "quantize='int8' or 'int4', ", "int8": "quantize='int4', "}
                advice = "" if self._source.scheme else smaller.get(self._quantize, "")
                raise ModelLoadError(
                    f"The weights of {self._source.name} need {format_bytes(size)}, but {device} "
                    f"has {format_bytes(room)} of memory free. Close other models, or use "
                    f"{advice}a device_map or a smaller model."
                )

    def build(
        self,
        tensors: Mapping[str, Tensor],
        head: ScoreHead | None,
        context: int,
        head_start: HeadStart,
    ) -> Model:
        source, quantize = self._source, self._settings.quantize
        head_start.wait()
        ops = {
            device: select_ops(device, self._dtype, self._settings.backend)
            for device in set(self._placement.devices.values())
        }
        head_start.hand_over(ops.values())
        if self._meta_model is None:
            (only_ops,) = ops.values()
            read = Digesting(tensors, self._matrices)
            decoder = build_decoder(source.config, only_ops, quantize, tensors, read.matrices)
            head_start.close()
            self._fill(decoder.weights, read, head)
            self.has_lm_head = decoder.has_lm_head
            return decoder
        from ..models.transformers_backend import TransformersModel

        logger.info("%s runs through transformers' modelling code. %s", source.name, self._reason)
        converted = self._meta_model.adopt(tensors, self._matrices)
        read = Digesting(converted, converted.matrices)
        model = TransformersModel(self._meta_model, self._placement, ops, quantize, read.matrices)
        head_start.close()
        self._fill(model.weights, read, head)
        self.has_lm_head = self._meta_model.has_lm_head
        model.prepare(context)
        return model

    def _fill(self, weights: Weights, read: Digesting, head: ScoreHead | None) -> None:
        name = self._source.name
        if head is not None:
            list_score_head(head, weights)
        if self._source.folder is None and (extra := weights.match([*read, *read.matrices])[2]):
            raise UnsupportedModelError(
                f"{name} has tensors that its config does not describe, such as {extra[0]}, so a "
                "copy would not behave like it."
            )
        tensors: Mapping[str, Tensor] = read
        if self._source.adapter is not None:
            self.adapter, tensors = adopt_adapter(self._source.adapter, weights, read)
        weights.fill(tensors, name)
        for stored, digest in read.digests().items():
            own = weights.rename(stored) or stored
            own = weights.aliases.get(own, own)
            self.digests[own], self.corners[own] = digest, read.corners.get(stored)

    def _try_decoder(self) -> str | None:
        """Measure our decoder, or say why it cannot run the model."""
        config = self._source.config
        if self._source.custom_class:
            return "It has its own class."
        if reason := why_not_native(config):
            return reason
        ops = Ops(torch.device("meta"), self._dtype)
        try:
            decoder = build_decoder(config, ops, self._quantize, matrices=self._matrices)
        except UnsupportedModelError as error:  # Its experts cannot share a matrix.
            return str(error)
        self._decoder_bytes = decoder.weights.nbytes
        return None

    def _parameter_bytes(self) -> dict[str, int]:
        assert self._meta_model is not None
        return self._meta_model.weight_bytes(self._dtype, self._quantize, self._matrices)

    def _fits_first_gpu(self) -> bool:
        """Spreading a model slows it down, so it is done only if asked for or needed."""
        if self._settings.device_map not in ("auto", "sequential"):
            return False
        return self._decoder_bytes <= room_for_weights()[0]

    def _make_meta_model(self, reason: str) -> MetaModel:
        from ..models.transformers_backend import MetaModel

        source, settings = self._source, self._settings
        if states_mxfp4(source.config):
            raise UnsupportedModelError(
                f"The MXFP4 weights of {source.name} run only in this engine's own decoder. "
                f"{reason}"
            )
        trusted = source.folder if settings.trust_remote_code else None
        try:
            return MetaModel(source.config, settings.max_context, trusted, source.custom_class)
        except UnsupportedModelError as error:
            if source.custom_class or source.config.model_type not in (*QWEN3_5, *QWEN3_VL):
                raise
            raise UnsupportedModelError(
                f"{source.name} runs only in this engine's own decoder, which cannot take it. "
                f"{reason}"
            ) from error

    def _spread(self) -> Placement:
        from ..models.transformers_backend.device_map import infer_device_map, place

        assert self._meta_model is not None
        device_map = self._settings.device_map
        if isinstance(device_map, str):
            room, sizes = room_for_weights(), self._parameter_bytes()
            device_map = infer_device_map(self._meta_model, device_map, room, sizes)
        return place(self._meta_model, device_map)
