"""Where a model comes from: files, or a transformers model that is already in memory."""

from __future__ import annotations

import copy
import functools
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import InvalidRequestError, ModelLoadError, UnsupportedModelError
from ...settings import Settings
from ...utils import checks
from ..lora.peft import PeftAdapter
from ..models.heads.config import head_variant
from ..models.hf_config import read_config
from ..models.stored import StoredMatrix
from . import image_settings
from .adapted import AdaptedBase, base_of_files, base_of_model
from .adapters import find_peft_model
from .files import ModelFiles
from .kinds import check_language_model
from .quantized import Bitsandbytes, Scheme, method_name, read_scheme, split_checkpoint
from .tokenizer import given_tokenizer, read_tokenizer
from .transposed import upright

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """A model before it is loaded: its config, and functions for its tokenizer and weights."""

    name: str
    folder: Path | None
    config: Any
    generation: Mapping[str, Any]
    stated_dtype: Any
    tokenizer: Callable[[], Any]
    tensors: Callable[[], Mapping[str, Tensor]]
    """Returns the weights, and downloads them first if need be."""
    custom_class: Any = None
    """The class of a model in memory, if it is not one of transformers' own."""
    matrices: Callable[[], Mapping[str, StoredMatrix]] = dict
    """Returns the quantised weights, which `tensors` leaves out, under the names of plain ones."""
    scheme: str | None = None
    """The name of what quantised the `matrices`, such as "AWQ"."""
    bits: int = 4
    """The fewest that a weight of theirs has, by which memory is judged before they are fetched."""
    adapter: PeftAdapter | None = None
    """The adapter that was given in place of a model. The other fields are then its base's."""
    stored: Callable[[], Mapping[str, Tensor]] = dict
    """Returns every tensor as the files or the model have it, for the vision tower."""
    reader: Scheme | None = None
    """For those of them that are quantised."""
    image_settings: image_settings.ReadSettings | None = None
    is_gguf: bool = False


def open_source(model: Any, settings: Settings) -> ModelSource:
    source = _open(model, settings)
    given = image_settings.of_processor(settings.tokenizer)
    return source if given is None else replace(source, image_settings=given)


def _open(model: Any, settings: Settings) -> ModelSource:
    if settings.tokenizer is not None:
        settings = replace(settings, tokenizer=given_tokenizer(settings))
    if (peft_model := find_peft_model(model)) is not None:
        return _with_adapter(base_of_model(peft_model, settings))
    if isinstance(model, torch.nn.Module):
        return _from_memory(model, settings)
    if isinstance(model, str | os.PathLike):
        files = ModelFiles(model, settings.revision, settings.token, settings.gguf_file)
        return _from_gguf(files, settings) if files.gguf else _from_files(files, settings)
    raise checks.invalid("model", "a hub id, a folder or a transformers model", model)


def _with_adapter(adapted: AdaptedBase) -> ModelSource:
    with adapted.opening_base():
        base = open_source(adapted.base, adapted.settings)
    config = adapted.config(base.config)
    return replace(
        base,
        name=adapted.files.name if adapted.files else base.name,
        config=config,
        tokenizer=lambda: adapted.tokenizer(config) or base.tokenizer(),
        tensors=lambda: adapted.tensors(base),
        matrices=lambda: adapted.matrices(base),
        adapter=adapted.peft,
    )


def _from_files(files: ModelFiles, settings: Settings) -> ModelSource:
    if files.holds_only_adapter:
        return _with_adapter(base_of_files(files, settings))
    raw = files.read_config()
    if head_variant(raw) is not None:
        raise UnsupportedModelError(
            f"{files.name} is a head that drafts for another model, and cannot run alone. Load "
            f"that model, with `speculate=DraftModel({files.name!r})`."
        )
    scheme = read_scheme(raw, files.name)
    with files.as_plain_text() as folder:
        config = read_config(folder, raw, files.name, settings.trust_remote_code)
    check_language_model(files.name, config, config.architectures or ())

    def tokenizer() -> Any:
        if settings.tokenizer is not None:
            return settings.tokenizer
        return read_tokenizer(files, config, settings.trust_remote_code)

    # Older models keep their sampling defaults in the config.
    generation = files.read_json("generation_config.json") or raw
    dtype = config.dtype or config.get_text_config().dtype
    stored = functools.cache(files.tensors)
    source = ModelSource(
        name=files.name,
        folder=files.folder,
        config=config,
        generation=generation,
        stated_dtype=dtype,
        tokenizer=tokenizer,
        tensors=lambda: upright(stored(), config),
        stored=stored,
        image_settings=image_settings.in_folder(files),
    )
    return _read_as(scheme, source)


def _read_as(scheme: Scheme | None, source: ModelSource) -> ModelSource:
    """The source with the tensors of its quantised layers made into matrices."""
    split = functools.cache(lambda: split_checkpoint(scheme, source.tensors(), source.name))
    read = replace(source, tensors=lambda: split().tensors, matrices=lambda: split().matrices)
    return replace(read, reader=scheme, scheme=scheme.name, bits=scheme.bits) if scheme else read


def _from_gguf(files: ModelFiles, settings: Settings) -> ModelSource:
    from .gguf import GgufModel

    model = GgufModel(files, own_tokenizer=settings.tokenizer is None)
    source = ModelSource(
        name=files.name,
        folder=files.folder,
        config=model.config,
        generation=model.generation,
        stated_dtype=model.dtype,
        tokenizer=model.tokenizer if settings.tokenizer is None else lambda: settings.tokenizer,
        tensors=model.tensors,
        matrices=model.matrices,
        is_gguf=True,
    )
    return source if model.bits is None else replace(source, scheme="GGUF", bits=model.bits)


def _from_memory(model: Any, settings: Settings) -> ModelSource:
    from transformers import PreTrainedModel  # Slow, but whoever holds a model has imported it.

    kind = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise UnsupportedModelError(
            f"A {kind} is not a transformers model. If it wraps one, pass the model inside."
        )
    check_language_model(model.name_or_path or "This model", model.config, [kind])
    is_stock = type(model).__module__.startswith("transformers.models.")
    generates = model.can_generate() and model.get_output_embeddings() is not None
    if not generates and not is_stock:
        raise UnsupportedModelError(
            f"A {kind} has no language-model head, and only transformers' own classes run without "
            "one. Load it with AutoModel or AutoModelForSequenceClassification."
        )
    if settings.tokenizer is None:
        raise InvalidRequestError(f"A loaded {kind} needs its tokenizer: pass `tokenizer=`.")
    if settings.revision is not None:
        raise InvalidRequestError("revision is for hub ids, and this model is already loaded.")
    if settings.gguf_file is not None:
        raise InvalidRequestError("gguf_file is for folders and hub ids, and this model is loaded.")
    name = model.name_or_path or kind
    config = copy.deepcopy(model.config)
    config.architectures = [kind]  # The config still names the class that was saved.
    scheme = _scheme_in_memory(config, name)
    tensors = model.state_dict()
    if offloaded := [key for key, tensor in tensors.items() if tensor.is_meta]:
        raise ModelLoadError(
            f"{offloaded[0]} of {name} is offloaded or was never loaded, so it cannot be copied. "
            "Pass the model's name or folder instead."
        )
    if _has_user_hooks(model):
        logger.warning("The hooks on %s are not copied: the engine runs its weights only.", name)
    source = ModelSource(
        name=name,
        folder=None,
        config=config,
        generation=model.generation_config.to_diff_dict() if generates else {},
        stated_dtype=model.dtype,
        tokenizer=lambda: settings.tokenizer,
        tensors=lambda: tensors,
        custom_class=None if is_stock else type(model),
        stored=lambda: tensors,
        image_settings=image_settings.by_name(
            model.name_or_path, getattr(config, "_commit_hash", None), settings.token
        ),
    )
    return _read_as(scheme, source)


def _scheme_in_memory(config: Any, name: str) -> Scheme | None:
    """Only bitsandbytes' state dict is what it would save. Other kernels repack their weights."""
    if not (stated := getattr(config, "quantization_config", None)):
        return None
    fields = stated if isinstance(stated, Mapping) else stated.to_dict()
    if (method := method_name(fields)) != Bitsandbytes.name:
        raise UnsupportedModelError(
            f"{name} is quantised with {method}, whose layout in memory cannot be copied. Pass the "
            "model's name or folder instead."
        )
    return Bitsandbytes(fields, name)


def _has_user_hooks(model: torch.nn.Module) -> bool:
    return any(
        not getattr(hook, "__module__", "").startswith("transformers.")
        for module in model.modules()
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )
