"""Finds the base of an adapter that is given in place of a model."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor, nn

from ...errors import ModelLoadError, UnsupportedModelError
from ...settings import Settings
from ..lora.peft import PeftAdapter, without_base_layer
from ..models.stored import StoredMatrix
from .adapters import CONFIG_FILE, adapter_from_files, adapter_from_model
from .files import ModelFiles
from .tokenizer import read_tokenizer
from .wrappers import Renamed

logger = logging.getLogger(__name__)

_EMBEDDINGS = ("embed_tokens", "embed_in", "wte", "word_embeddings")
_HEADS = ("lm_head", "embed_out")
_HEAD_WEIGHT = "lm_head.weight"
_ADVICE = "To use another copy of the base, load that, and then call `load_lora`."
# Where PEFT's wrappers keep the module that they stand in for.
_WRAPPED = ("base_layer", "original_module", "token_adapter")


class _Source(Protocol):
    @property
    def config(self) -> Any: ...

    def tensors(self) -> Mapping[str, Tensor]: ...

    def matrices(self) -> Mapping[str, StoredMatrix]: ...


@dataclass(frozen=True)
class AdaptedBase:
    """An adapter, its base, and what has to change about that before a model is built."""

    peft: PeftAdapter
    base: Any
    """A hub id, a folder or a transformers model."""
    settings: Settings
    """Those to open the base with."""
    files: ModelFiles | None = None

    @contextlib.contextmanager
    def opening_base(self) -> Iterator[None]:
        """An error says where the base's name came from, since the user never gave it."""
        try:
            yield
        except ModelLoadError as error:
            if isinstance(self.base, str):
                error.args = (
                    f"{self.peft.source} is an adapter for {self.base!r}. {error} {_ADVICE}",
                )
            raise

    def config(self, base: Any) -> Any:
        config = copy.deepcopy(base)
        text = config.get_text_config()
        if self._unties:
            config.tie_word_embeddings = text.tie_word_embeddings = False
        for name, tensor in self.peft.whole.items():
            if _module_of(name) in _EMBEDDINGS:  # Its trainer may have added tokens.
                text.vocab_size = len(tensor)
        if (score := self.peft.whole.get("score.weight")) is not None:
            config.architectures = ["AutoModelForSequenceClassification"]
            config.num_labels = len(score)
        return config

    def tokenizer(self, config: Any) -> Any:
        """The one that was saved with the adapter, unless the user gave one. Or else None."""
        files, settings = self.files, self.settings
        if settings.tokenizer is None and files and files.read_json("tokenizer_config.json"):
            return read_tokenizer(files, config, settings.trust_remote_code)
        return None

    def tensors(self, base: _Source) -> Mapping[str, Tensor]:
        """The base's, with a tensor for each head that it lacks. `adopt_adapter` does the rest."""
        own = base.tensors()
        added: dict[str, Any] = {n: t for n, t in self.peft.whole.items() if n.startswith("score.")}
        names = {name: name for name in (*own, *added)}
        if (embedding := self._source_of_head(base)) in own:
            names[_HEAD_WEIGHT] = embedding
        return Renamed(ChainMap(added, own), names)  # type: ignore[arg-type]

    def matrices(self, base: _Source) -> Mapping[str, StoredMatrix]:
        """The same for the base's quantised matrices."""
        own = base.matrices()
        embedding = self._source_of_head(base)
        return {**own, _HEAD_WEIGHT: own[embedding]} if embedding in own else own

    def _source_of_head(self, base: _Source) -> str:
        """The name of the tied embedding, if the head needs its own copy of that. Or else ""."""
        configs = (base.config, base.config.get_text_config())
        is_tied = any(getattr(config, "tie_word_embeddings", False) for config in configs)
        has_score = any(name.startswith("score.") for name in self.peft.whole)
        if has_score or not (self._unties and is_tied):
            return ""
        names = [*base.tensors(), *base.matrices()]
        if any(_module_of(name) in _HEADS for name in names):
            return ""
        return next((name for name in names if _module_of(name) in _EMBEDDINGS), "")

    @property
    def _unties(self) -> bool:
        """PEFT adapts or replaces a tied embedding or head alone. Trainable tokens change both."""
        wholes = [name for name in self.peft.whole if ".base_layer." not in name]
        names = [*wholes, *(f"{path}.weight" for path in self.peft.modules)]
        return any(_module_of(name) in _EMBEDDINGS + _HEADS for name in names)


def base_of_files(files: ModelFiles, settings: Settings) -> AdaptedBase:
    peft = adapter_from_files(files)
    base = peft.config.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise ModelLoadError(
            f"{files.name} holds an adapter, and its {CONFIG_FILE} does not name the base. Load "
            "that model, and then call `load_lora`."
        )
    if base == files.name or (
        os.path.isdir(base) and ModelFiles(base, None, None).holds_only_adapter
    ):
        raise ModelLoadError(f"The base of the adapter {files.name} is {base}, an adapter too.")
    _check_plain_base(peft)
    return AdaptedBase(peft, base, replace(settings, revision=peft.config.get("revision")), files)


def base_of_model(model: Any, settings: Settings) -> AdaptedBase:
    peft = adapter_from_model(model)
    if any(vars(module).get("merged_adapters") for module in model.modules()):
        raise UnsupportedModelError(
            "This PEFT model's adapter is merged, and would be applied twice. Call "
            "`unmerge_adapter()`, or pass the result of `merge_and_unload()`."
        )
    base = _without_adapters(model.get_base_model() if hasattr(model, "get_base_model") else model)
    quantization = getattr(base.config, "quantization_config", None)
    # Of quantised models in memory, only bitsandbytes' 4-bit ones can be copied.
    if quantization and not getattr(base, "is_loaded_in_4bit", False) and base.name_or_path:
        _check_plain_base(peft)
        logger.warning(
            "The PEFT model's quantised base cannot be copied, so it is read again from %s, as it "
            "is stored there. Pass `quantize=` if that is not quantised and memory is short.",
            base.name_or_path,
        )
        base = base.name_or_path
    return AdaptedBase(peft, base, settings)


def _check_plain_base(peft: PeftAdapter) -> None:
    if peft.changed_base:
        raise UnsupportedModelError(
            f"{peft.source} has {peft.changed_base}, which changed its base's weights, so it is "
            "wrong on those that are stored. Save it with "
            "`path_initial_model_for_weight_conversion=`."
        )


def _without_adapters(module: nn.Module) -> Any:
    """A copy of the tree of modules that shares their tensors, without PEFT's wrappers."""
    for name in _WRAPPED:
        if (inner := module._modules.get(name)) is not None:
            return _without_adapters(inner)
    bare = object.__new__(type(module))
    vars(bare).update(vars(module))
    vars(bare).pop("peft_config", None)
    bare._modules = {
        name: None if child is None else _without_adapters(child)
        for name, child in module._modules.items()
    }
    return bare


def _module_of(name: str) -> str:
    """The last part of the path of a weight's module."""
    return without_base_layer(name).removesuffix(".weight").rpartition(".")[2]
