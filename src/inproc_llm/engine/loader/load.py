"""From a hub id, a folder or a transformers model to a model that can run."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...errors import InvalidRequestError, ModelLoadError, UnsupportedModelError
from ...settings import Settings
from ..memory import available_bytes, format_bytes
from ..models.base import Model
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
from ..models.weights import Weights
from ..ops import Ops, select_ops
from .fingerprint import tensor_digest
from .head_start import HeadStart
from .info import ModelInfo, describe
from .kinds import check_head
from .sources import ModelSource, open_source
from .wrappers import Unwrapped

if TYPE_CHECKING:
    from ..models.transformers_backend import MetaModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    tokenizer: Any
    info: ModelInfo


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
        plan.check_room()
        try:
            tensors = Unwrapped(opened.tensors(), ModelLoadError)
            check_head(opened.name, tensors)
            if dtype is None and (found := dtype_of_matrices(tensors)) != torch.bfloat16:
                plan = _Plan(opened, settings, found, device)
                plan.check_room()
            model = plan.build(tensors, info.context, head_start or HeadStart())
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise ModelLoadError(f"{opened.name} does not fit in memory: {error}") from error
    if settings.graphs == "load" and not model.recordable:
        logger.warning("graphs='load' has no effect: steps of %s cannot be recorded.", info.name)
    return LoadedModel(model, tokenizer, replace(info, weight_digests=plan.digests))


class Digesting(Mapping[str, Tensor]):
    """Wraps a checkpoint's tensors, and records the digest of each one as it is read."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.digests: dict[str, bytes] = {}

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        self.digests[name] = tensor_digest(tensor)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class _Plan:
    """Which code will run the model, and on which devices."""

    def __init__(
        self,
        source: ModelSource,
        settings: Settings,
        dtype: torch.dtype,
        device: torch.device | None,
    ) -> None:
        """Without a `device`, the settings' `device_map` decides."""
        self._source, self._settings, self._dtype = source, settings, dtype
        self.digests: dict[str, bytes] = {}
        self._stored_dtype = torch.int8 if settings.quantize else dtype
        self._meta_model: MetaModel | None = None
        """Set if transformers' code will run the model, and not our decoder."""
        reason = "It has its own class." if source.custom_class else why_not_native(source.config)
        if device is None and reason is None and self._fits_first_gpu():
            device = torch.device("cuda", 0)
        if reason is not None:
            self._meta_model = self._make_meta_model(reason)
        elif device is None:
            try:
                self._meta_model = self._make_meta_model("device_map may use several devices.")
            except UnsupportedModelError as error:
                raise UnsupportedModelError(
                    f"{source.name} runs on one device only, so device_map cannot spread it. "
                    "Pass `device=`, with quantize='int8' if memory is short."
                ) from error
        self._placement = self._spread() if device is None else Placement({"": device})
        if reason is None and self._placement.only_device is not None:
            self._meta_model = None

    def check_room(self) -> None:
        needs: Mapping[torch.device, int]
        if self._meta_model is None:
            needs = {self._placement.device_of(""): self._decoder_bytes()}
        else:
            needs = self._meta_model.weight_bytes(self._placement, self._stored_dtype.itemsize)
        for device, size in needs.items():
            if size > (room := available_bytes(device)):
                smaller = "" if self._settings.quantize else "quantize='int8', "
                raise ModelLoadError(
                    f"The weights of {self._source.name} need {format_bytes(size)}, but {device} "
                    f"has {format_bytes(room)} of memory free. Close other models, or use "
                    f"{smaller}a device_map or a smaller model."
                )

    def build(self, tensors: Mapping[str, Tensor], context: int, head_start: HeadStart) -> Model:
        source, settings = self._source, self._settings
        head_start.wait()
        ops = {
            device: select_ops(device, self._dtype, settings.backend)
            for device in set(self._placement.devices.values())
        }
        head_start.hand_over(ops.values())
        if self._meta_model is None:
            (only_ops,) = ops.values()
            decoder = build_decoder(
                source.config, only_ops, settings.quantize, tensors, source.matrices()
            )
            head_start.close()
            self._fill(decoder.weights, tensors)
            return decoder
        from ..models.transformers_backend import TransformersModel

        tensors = self._meta_model.adopt(tensors)
        model = TransformersModel(self._meta_model, self._placement, ops, settings.quantize)
        head_start.close()
        self._fill(model.weights, tensors)
        model.prepare(context)
        return model

    def _fill(self, weights: Weights, tensors: Mapping[str, Tensor]) -> None:
        name = self._source.name
        extra = weights.match(tensors)[2]
        if extra and self._source.folder is None:
            raise UnsupportedModelError(
                f"{name} has tensors that its config does not describe, such as {extra[0]}, so a "
                "copy would not behave like it."
            )
        digesting = Digesting(tensors)
        weights.fill(digesting, name)
        for stored, digest in digesting.digests.items():
            own = weights.rename(stored) or stored
            self.digests[weights.aliases.get(own, own)] = digest

    def _decoder_bytes(self) -> int:
        ops = Ops(torch.device("meta"), self._dtype)
        return build_decoder(self._source.config, ops, self._settings.quantize).weights.nbytes

    def _fits_first_gpu(self) -> bool:
        """Spreading a model slows it down, so it is done only if asked for or needed."""
        if self._settings.device_map not in ("auto", "sequential"):
            return False
        return self._decoder_bytes() <= room_for_weights()[0]

    def _make_meta_model(self, reason: str) -> MetaModel:
        from ..models.transformers_backend import MetaModel

        source, settings = self._source, self._settings
        if getattr(source.config, "quantization_config", None):
            raise UnsupportedModelError(
                f"The MXFP4 weights of {source.name} run only in this engine's own decoder. "
                f"{reason}"
            )
        logger.info("%s runs through transformers' modelling code. %s", source.name, reason)
        trusted = source.folder if settings.trust_remote_code else None
        return MetaModel(source.config, settings.max_context, trusted, source.custom_class)

    def _spread(self) -> Placement:
        from ..models.transformers_backend.device_map import infer_device_map, place

        assert self._meta_model is not None
        device_map = self._settings.device_map
        if isinstance(device_map, str):
            room = room_for_weights()
            device_map = infer_device_map(self._meta_model, device_map, room, self._stored_dtype)
        return place(self._meta_model, device_map)
