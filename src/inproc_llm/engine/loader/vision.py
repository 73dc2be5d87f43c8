"""Finds what a model needs for images, and reads none of it until one comes."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ...errors import InvalidRequestError, ModelLoadError, UnsupportedModelError
from ...settings import Settings
from ..lora.tower import TOWER_NAME, TowerEdits, tower_digest
from ..ops import Ops
from ..vision import FAMILIES, Vision
from ..vision.family import Family
from ..vision.processor import ImageProcessor
from .checkpoint import Checkpoint
from .fingerprint import tensor_digest
from .identity import config_facts
from .quantized import Scheme, split_checkpoint
from .quantized.scheme import SplitCheckpoint
from .sources import ModelSource
from .wrappers import Renamed, Unwrapped

# bitsandbytes keeps a matrix's scales under its name.
_AFTER_WEIGHT = re.compile(r"(?<=\.weight)\..*")
_REMEDY = "Load the model again, or give its tower's tensors to `update_weights`."


class VisionPlan:
    """Whether a model will take images. Making one checks `mm_processor_kwargs`."""

    def __init__(self, source: ModelSource, tokenizer: Any, settings: Settings) -> None:
        self._source, self._options = source, settings.mm_processor_kwargs or {}
        self.why_no_images: str | None = None
        self._found: tuple[Family, ImageProcessor] | None = None
        try:
            family = _family_of(source, tokenizer)
        except UnsupportedModelError as error:
            self._refuse(str(error))
        else:
            assert source.image_settings is not None
            processor = ImageProcessor(source.name, family, source.image_settings, self._options)
            self._found = family, processor

    def build(self, ops: Ops) -> Vision | None:
        if self._found is None:
            return None
        (family, processor), source = self._found, self._source
        stored = source.stored()
        likely = Renamed(stored, {name: name for name in stored if TOWER_NAME.search(name)})
        bare = Unwrapped(likely, ModelLoadError).given_names
        names = {own: given for name, given in bare.items() if (own := family.own_name(name))}
        if not names:
            self._refuse("its weights include no vision tower")
            return None
        if isinstance(stored, Checkpoint):
            tower = _in_files(source, stored.only(names.values()), names)
        else:
            tower = _in_memory(source, {own: stored[given] for own, given in names.items()})
        edits = None
        if source.adapter is not None and (digest := tower_digest(source.adapter)):
            edits = TowerEdits(source.adapter, digest, family.own_name)
        facts = config_facts(source.config.vision_config)
        return Vision(source.name, family, processor, tower, edits, facts, ops.device, ops.dtype)

    def _refuse(self, reason: str) -> None:
        self.why_no_images = f"{self._source.name} takes no images: {reason}."
        if self._options:
            raise InvalidRequestError(
                f"mm_processor_kwargs cannot be used. {self.why_no_images}"
            ) from None


class StoredTower:
    """A tower's tensors where they lie, under the tower's names."""

    def __init__(
        self,
        model_name: str,
        tensors: Mapping[str, Tensor],
        scheme: Scheme | None,
        check_unchanged: Callable[[str], None],
    ) -> None:
        """`check_unchanged` raises if a weight is no longer as it was when the model was loaded."""
        self._model_name, self._tensors, self._scheme = model_name, tensors, scheme
        self._check_unchanged = check_unchanged
        self._digests: dict[str, bytes] = {}

    def read(self, name: str) -> Tensor:
        self._check_unchanged(name)
        tensors, matrices = self._split
        if name in matrices:
            tensor = matrices[name].dequantize()
        elif name in tensors:
            tensor = tensors[name].to("cpu", copy=True)
        else:
            raise ModelLoadError(f"{name}, of the vision tower of {self._model_name}, is missing.")
        self._check_unchanged(name)
        if name not in self._digests:
            self._digests[name] = tensor_digest(tensor)
        return tensor

    def digest(self, name: str) -> bytes:
        if name in self._digests:
            self._check_unchanged(name)
        else:
            self.read(name)
        return self._digests[name]

    @functools.cached_property
    def _split(self) -> SplitCheckpoint:
        if self._scheme is None:
            return split_checkpoint(None, self._tensors, self._model_name)
        split = self._scheme.split(self._tensors, with_towers=True)
        layers = {name.removesuffix(".weight") for name in split.matrices}
        for name in split.tensors:
            if name.rpartition(".")[0] in layers and not name.endswith(".bias"):
                raise UnsupportedModelError(
                    f"The vision tower of {self._model_name} has {name}, which would not be used, "
                    "and may change what its quantised weights mean."
                )
        return split


def _family_of(source: ModelSource, tokenizer: Any) -> Family:
    config = source.config
    if source.is_gguf:
        raise UnsupportedModelError(
            "a GGUF file holds only a language model, and mmproj files are not read"
        )
    if getattr(config, "vision_config", None) is None:
        raise UnsupportedModelError(f"it is a language model only ({config.model_type})")
    if config.model_type not in FAMILIES:
        raise UnsupportedModelError(
            f"the vision tower of {config.model_type} is not supported. Supported: "
            + ", ".join(FAMILIES)
        )
    if source.custom_class:
        raise UnsupportedModelError("it has its own class, which may treat them in its own way")
    if source.image_settings is None:
        raise UnsupportedModelError(
            "its image processor was not found. Put its preprocessor_config.json beside its "
            "config, or pass its processor as `tokenizer=`"
        )
    return FAMILIES[config.model_type](config, tokenizer)


def _in_files(source: ModelSource, checkpoint: Checkpoint, names: dict[str, str]) -> StoredTower:
    model_name = source.name

    def check_unchanged(_: str) -> None:
        if path := checkpoint.changed_file():
            raise ModelLoadError(
                f"{path} has changed or gone since {model_name} was loaded, and its vision tower "
                f"is read from there for the first image. {_REMEDY}"
            )

    return StoredTower(model_name, Renamed(checkpoint, names), source.reader, check_unchanged)


def _in_memory(source: ModelSource, tensors: dict[str, Tensor]) -> StoredTower:
    """A tensor's version would not show a write through `.data`, so the values are compared."""
    model_name = source.name
    digests: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
    for name, tensor in tensors.items():
        digests[_AFTER_WEIGHT.sub("", name)][name] = tensor_digest(tensor)

    def check_unchanged(name: str) -> None:
        if any(tensor_digest(tensors[part]) != old for part, old in digests[name].items()):
            raise ModelLoadError(
                f"{name} has changed since this LLM was made from {model_name}, whose vision "
                f"tower is copied for the first image. {_REMEDY}"
            )

    return StoredTower(model_name, tensors, source.reader, check_unchanged)
