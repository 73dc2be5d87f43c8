"""A model's image processor and vision tower, which are read when the first image needs them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InvalidRequestError, LLMError, ModelLoadError
from ..lora.tower import TowerEdits
from ..memory import is_out_of_memory
from ..models.placement import without_callers_modes
from ..types import Adapter, ImageRules
from .family import Family, ImageLayout, Inputs
from .processor import ImageProcessor
from .weights import Stored, TowerWeights

_FAST_BF16 = ("avx512_bf16", "amx_bf16")


class Vision:
    """A `Tower`, and all that comes before it. Only `encode`, `unload` and `update` take turns."""

    def __init__(
        self,
        name: str,
        family: Family,
        processor: ImageProcessor,
        stored: Stored,
        edits: TowerEdits | None,
        facts: Mapping[str, Any],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`edits` are those of the adapter that the LLM is made from. `facts` are the config's."""
        self._name, self._family, self._processor = name, family, processor
        self._facts, self._device, self._dtype = facts, device, dtype
        self._merged = edits and edits.digest
        self._weights = TowerWeights(name, family, stored, edits, device, _runs_in(device, dtype))
        self._identity: str | None = None
        self._identity_lock = threading.Lock()

    @property
    def rules(self) -> ImageRules:
        return self._family.rules

    @property
    def marker(self) -> str:
        """What the chat template writes for an image, and `ImageLayout.text` replaces."""
        return self._family.marker

    @property
    def identity(self) -> str:
        """Of the weights and the processor's settings. The first use reads the tower's files."""
        if (known := self._identity) is not None:
            return known
        with self._identity_lock, without_callers_modes():
            if self._identity is None:
                facts = [self._facts, self._processor.facts, self._merged]
                text = json.dumps(facts, sort_keys=True, default=str)
                digest = hashlib.blake2b(text.encode(), digest_size=16)
                for name, own in self._weights.digests().items():
                    digest.update(name.encode() + own)
                self._identity = digest.hexdigest()
            return self._identity

    def processor_config(self) -> str:
        """A preprocessor_config.json with `mm_processor_kwargs` applied, for a router."""
        return json.dumps(self._processor.settings, indent=2, sort_keys=True)

    def layout(self, width: int, height: int) -> ImageLayout:
        """It touches no pixels."""
        return self._processor.layout(width, height)

    def process(self, image: Any) -> Mapping[str, Tensor]:
        """The tower's inputs for a PIL image in RGB."""
        with without_callers_modes():
            return self._processor.process(image)

    def check_inputs(self, inputs: Inputs) -> ImageLayout:
        """For one image's tensors that were made elsewhere, under transformers' names."""
        layout = self._family.check_inputs(inputs)
        if not _is_finite(inputs["pixel_values"]):
            raise InvalidRequestError("The image's pixel_values hold NaN or infinity.")
        return layout

    def check_adapter(self, adapter: Adapter | None) -> None:
        """Refuse images for a request whose adapter needs another tower than this."""
        if (adapter and adapter.tower_digest) == self._merged:
            return
        if adapter is not None and adapter.tower_digest:
            raise InvalidRequestError(
                f"The adapter {adapter.name!r} changes the vision tower, which cannot differ from "
                "request to request, so it takes no images here. Make an LLM from the adapter "
                "itself: pass it in place of the model."
            )
        raise InvalidRequestError(
            "This LLM was made from an adapter that changes the vision tower, so only that "
            "adapter takes images. Make another LLM from the base model."
        )

    def encode(self, inputs: Inputs, is_cancelled: Callable[[], bool]) -> Tensor:
        """As `Tower.encode`, in the model's dtype."""

        def check_cancelled(*_: object) -> None:
            if is_cancelled():
                raise CancelledError

        num_rows = self._family.check_inputs(inputs).num_rows
        with without_callers_modes(), self._on_own_stream():
            vectors = self._run(inputs, check_cancelled)
        if vectors is None:
            raise LLMError(
                f"{self._device} has no room to encode an image of {num_rows:,} tokens. Use a "
                "smaller image, or a lower limit in mm_processor_kwargs."
            )
        wanted = (self.rules.levels, num_rows, self._family.config.text_config.hidden_size)
        if vectors.shape != wanted:
            raise ModelLoadError(
                f"The vision tower of {self._name} does not fit its language model: its vectors "
                f"have the shape {tuple(vectors.shape)}, not {wanted}."
            )
        if not _is_finite(vectors):
            raise LLMError(
                f"The vision tower of {self._name} gave NaN or infinity in {self._dtype}. Its "
                "weights are damaged, or need dtype='bfloat16'."
            )
        return vectors

    def unload(self) -> None:
        with self._on_own_stream():
            self._weights.unload()

    def close(self) -> None:
        """Let go of the weights for good."""
        self._weights.close()

    def check_update(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """Raise unless those of the tensors that are the tower's fit it. Gives their own names."""
        names = {given: own for given in tensors if (own := self._family.own_name(given))}
        with without_callers_modes():
            for given, own in names.items():
                self._weights.check_update(given, own, tensors[given])
        return names

    def update(self, name: str, tensor: Tensor, digest: bytes) -> None:
        """Take a checked tensor. The device gets it with the next image."""
        with self._identity_lock:
            if self._weights.update(name, tensor, digest):
                self._identity = None

    def _run(self, inputs: Inputs, check_cancelled: Callable[..., None]) -> Tensor | None:
        """None if memory runs out, so that no error's frames hold the activations."""
        tower = self._weights.on_device(check_cancelled)
        lists = (module for module in tower.modules() if isinstance(module, nn.ModuleList))
        with contextlib.ExitStack() as hooks:
            for layer in (layer for layers in lists for layer in layers):
                hooks.enter_context(layer.register_forward_pre_hook(check_cancelled))
            try:
                placed = {name: tensor.to(self._device) for name, tensor in inputs.items()}
                return self._family.run(tower, placed).to("cpu", self._dtype)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        return None

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """Steps and the tower's layers then share a GPU, and neither queues behind the other."""
        if self._device.type != "cuda":
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()


def _runs_in(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """A CPU without instructions for 16-bit products is several times faster in float32."""
    if device.type != "cpu":
        return dtype
    is_fast = dtype == torch.bfloat16 and any(map(torch.cpu.get_capabilities().get, _FAST_BF16))
    return dtype if is_fast else torch.float32


def _is_finite(tensor: Tensor) -> bool:
    return all(end.isfinite() for end in tensor.aminmax())
