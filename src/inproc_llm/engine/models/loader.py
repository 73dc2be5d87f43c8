"""From a hub id or folder to a model that can run, with its tokenizer and defaults."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from ...errors import InvalidRequestError, ModelLoadError, UnsupportedModelError, unknown_name
from ...settings import Settings
from ..memory import available_bytes, format_bytes
from ..ops import Ops, select_ops
from .architecture import read_architecture
from .checkpoint import ModelFiles
from .decoder import Decoder
from .info import ModelInfo, describe
from .model import Model
from .weights import Weights

logger = logging.getLogger(__name__)

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
}


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    tokenizer: Any
    info: ModelInfo


def load_model(source: Any, settings: Settings) -> LoadedModel:
    device = _resolve_device(settings.device)
    files = ModelFiles(source, settings.revision, settings.token)
    config = _read_config(files, settings)
    arch = read_architecture(config)
    dtype = _resolve_dtype(settings.dtype, config)
    _check_room(Decoder(arch, Ops(torch.device("meta"), dtype)).weights, device, files.name)
    tokenizer = settings.tokenizer or _read_tokenizer(files, settings)
    info = describe(
        files.name, files.folder, config, files.read_json("generation_config.json"), tokenizer
    )
    tensors = files.tensors()
    if arch.tied_embeddings and _has_own_head(tensors):
        arch = dataclasses.replace(arch, tied_embeddings=False)
    try:
        model = Decoder(arch, select_ops(device, dtype, settings.backend))
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise ModelLoadError(f"{files.name} does not fit in {device} memory: {error}") from error
    _fill(model.weights, tensors, files.name)
    return LoadedModel(model, tokenizer, info)


def _resolve_device(name: Any) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        # Making a tensor proves the device usable, and fills in its index.
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidRequestError(f"device={name!r} cannot be used: {reason}") from error
    if device.type == "meta":
        raise InvalidRequestError("device='meta' holds no data, so it cannot run a model.")
    return device


def _resolve_dtype(wanted: Any, config: Any) -> torch.dtype:
    if wanted == "auto":
        return config.dtype if config.dtype in _DTYPES.values() else torch.float32
    name = str(wanted).removeprefix("torch.")
    if name not in _DTYPES:
        raise unknown_name("dtype", name, _DTYPES)
    return _DTYPES[name]


def _read_config(files: ModelFiles, settings: Settings) -> Any:
    raw = files.read_json("config.json")
    if not raw:
        raise ModelLoadError(f"{files.name} has no config.json, so it is not a model's folder.")
    if quantization := raw.get("quantization_config"):
        raise UnsupportedModelError(
            f"{files.name} is quantised with {quantization.get('quant_method')!r}, which is not "
            "supported. Load the unquantised model."
        )
    try:
        return AutoConfig.from_pretrained(
            files.folder, trust_remote_code=settings.trust_remote_code
        )
    except Exception as error:  # transformers raises many kinds.
        raise UnsupportedModelError(
            f"Cannot use the config of {files.name} (model type {raw.get('model_type')!r}): {error}"
        ) from error


def _read_tokenizer(files: ModelFiles, settings: Settings) -> Any:
    advice = "Add its files to the folder, or pass `tokenizer=`."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            files.folder, trust_remote_code=settings.trust_remote_code
        )
    except Exception as error:  # transformers raises many kinds.
        raise ModelLoadError(
            f"Cannot load the tokenizer of {files.name}: {error} {advice}"
        ) from error
    # Given no files, transformers makes some families a tokenizer with no vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelLoadError(f"{files.name} has no tokenizer. {advice}")
    return tokenizer


def _check_room(weights: Weights, device: torch.device, name: str) -> None:
    if weights.nbytes > (room := available_bytes(device)):
        raise ModelLoadError(
            f"The weights of {name} need {format_bytes(weights.nbytes)}, but {device} has "
            f"{format_bytes(room)} of memory free. Close other models, or use a smaller model "
            "or dtype."
        )


def _has_own_head(tensors: Mapping[str, Tensor]) -> bool:
    """Fine-tunes sometimes train the head apart and leave the config saying that it is tied."""
    head, embedding = "lm_head.weight", "model.embed_tokens.weight"
    return head in tensors and embedding in tensors and not tensors[head].equal(tensors[embedding])


def _fill(weights: Weights, tensors: Mapping[str, Tensor], model_name: str) -> None:
    stored_as = {name: name for name in weights.parameters}
    stored_as |= {name: alias for alias, name in weights.aliases.items() if name not in tensors}
    if missing := [name for name, stored in stored_as.items() if stored not in tensors]:
        raise ModelLoadError(
            f"{len(missing)} of the weights of {model_name} are missing, such as {missing[0]}."
        )
    known = weights.parameters.keys() | weights.aliases.keys()
    if unused := [name for name in tensors if name not in known and "inv_freq" not in name]:
        logger.warning("%s has %d unused tensors, such as %s.", model_name, len(unused), unused[0])
    for name, parameter in weights.parameters.items():
        tensor = tensors[stored_as[name]]
        if tuple(tensor.shape) != parameter.shape:
            raise ModelLoadError(
                f"{name} has the shape {tuple(tensor.shape)} in the weights of {model_name}, "
                f"but its config implies {parameter.shape}."
            )
        parameter.write(tensor)
