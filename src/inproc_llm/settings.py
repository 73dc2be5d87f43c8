"""The settings of an `LLM`: their names and types, and their checked form."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from .drafts import Proposer
from .errors import InvalidRequestError
from .hints import unknown_setting
from .options import ChatOptions
from .utils import checks

if TYPE_CHECKING:
    import torch

MAX_DRAFT_TOKENS = 64


@dataclass(frozen=True)
class DraftModel:
    """For `speculate=`: draft with the model in a hub id or folder.

    That is an EAGLE-3, DFlash or DSpark head, or a small model of the same vocabulary.
    """

    model: str | os.PathLike[str]
    revision: str | None = None
    quantize: Literal["int8", "int4"] | None = None

    def __post_init__(self) -> None:
        parse_settings({"quantize": self.quantize})


class LLMSettings(TypedDict, total=False):
    """Settings:

    device: "auto" (CUDA if present, else the CPU) or any torch device.
    device_map: Spread the layers over devices, as in accelerate.
    dtype: "auto" (the checkpoint's), a name or a `torch.dtype`.
    quantize: "int8" or "int4" quantises the weights at load.
    gguf_file: Which GGUF file of a folder or hub id to load.
    backend: "auto" (the tuned kernels for the device) or "reference" (plain torch).
    max_context: Most tokens in a prompt and its reply. Default: the model's.
    kv_cache_tokens: Ceiling of the KV cache, which grows with need. Default: what memory allows.
    max_running: Samples in the batch at once. Default: 256.
    max_waiting: Samples queued beyond those, before `QueueFullError`. Default: 10,000.
    max_batch_tokens: Tokens in one step, drafts included. Default: 512 on the CPU, else 4,096.
    prefix_cache: Reuse the computation of earlier prompts. Default: True.
    graphs: Record steps on first need ("lazy"), up front ("load") or never (None). On a GPU, "lazy"
        records the common sizes up front too.
    speculate: "auto" (lookup or MTP drafts when they pay), None, a `DraftModel` or a `Proposer`.
    draft_tokens: None adapts the draft length; an integer fixes it.
    max_loras: Adapters in one step. More may be loaded, and wait their turn. Default: 8.
    seed: Seeds the requests that give none, by the order in which they are made.
    chat_template: Jinja text or a file, in place of the model's template.
    chat_format: The model's output format. "auto" detects it; "template" turns Harmony off.
    fetch_images: Read an image whose URL or file name is given as a string. Default: False.
    mm_processor_kwargs: Settings for the model's image processor: `{"do_image_splitting": False}`.
    tokenizer: A transformers tokenizer, a hub id or a folder, in place of the model's.
    revision: The branch, tag or commit on the hub.
    token: The hub token.
    trust_remote_code: Run the config, tokenizer and model code in a model's files. Default: False.
    """

    device: str | int | torch.device
    device_map: str | Mapping[str, Any] | None
    dtype: str | torch.dtype
    quantize: Literal["int8", "int4"] | None
    gguf_file: str | os.PathLike[str] | None
    backend: Literal["auto", "reference"]
    max_context: int | None
    kv_cache_tokens: int | None
    max_running: int
    max_waiting: int
    max_batch_tokens: int | None
    prefix_cache: bool
    graphs: Literal["lazy", "load"] | None
    speculate: Literal["auto"] | DraftModel | Proposer | None
    draft_tokens: int | None
    max_loras: int
    seed: int | None
    chat_template: str | os.PathLike[str] | None
    chat_format: str
    fetch_images: bool
    mm_processor_kwargs: Mapping[str, Any] | None
    tokenizer: Any
    revision: str | None
    token: str | bool | None
    trust_remote_code: bool


@dataclass(frozen=True, repr=False)  # No repr: it would show the token.
class Settings:
    """`LLMSettings` with their defaults. Whatever needs torch is checked by the loader."""

    device: Any = "auto"
    device_map: Any = None
    dtype: Any = "auto"
    quantize: str | None = None
    gguf_file: Any = None
    backend: str = "auto"
    max_context: int | None = None
    kv_cache_tokens: int | None = None
    max_running: int = 256
    max_waiting: int = 10_000
    max_batch_tokens: int | None = None
    prefix_cache: bool = True
    graphs: str | None = "lazy"
    speculate: Any = "auto"
    draft_tokens: int | None = None
    max_loras: int = 8
    seed: int | None = None
    chat_template: Any = None
    chat_format: str = "auto"
    fetch_images: bool = False
    mm_processor_kwargs: Mapping[str, Any] | None = None
    tokenizer: Any = None
    revision: str | None = None
    token: str | bool | None = None
    trust_remote_code: bool = False


_RANGES: dict[str, tuple[float, float]] = {
    "max_context": (2, 2**31 - 1),
    "kv_cache_tokens": (2, 2**31 - 1),
    "max_running": (1, 65_536),
    "max_waiting": (0, 2**31 - 1),
    "max_batch_tokens": (1, 1_048_576),
    "draft_tokens": (0, MAX_DRAFT_TOKENS),
    "max_loras": (1, 256),
    "seed": (-math.inf, math.inf),
}
_CHOICES = {
    "quantize": (None, "int8", "int4"),
    "backend": ("auto", "reference"),
    "graphs": ("lazy", "load", None),
}


def parse_settings(given: Mapping[str, Any]) -> Settings:
    values = dict(given)
    for name, value in given.items():
        if name not in LLMSettings.__optional_keys__:
            raise unknown_setting(
                name, LLMSettings.__optional_keys__, ChatOptions.__optional_keys__
            )
        if name in _RANGES and not (value is None and getattr(Settings, name) is None):
            values[name] = checks.integer(name, value, *_RANGES[name])
        elif name in _CHOICES and value not in _CHOICES[name]:
            raise checks.invalid(name, " or ".join(map(repr, _CHOICES[name])), value)
        elif name in ("prefix_cache", "fetch_images", "trust_remote_code"):
            values[name] = checks.flag(name, value)
        elif name == "mm_processor_kwargs" and value is not None:
            if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
                raise checks.invalid(name, "a dict of the image processor's settings", value)
            # The processor is made at the first image, by when the caller's dict may have changed.
            values[name] = copy.deepcopy(dict(value))
    settings = Settings(**values)
    speculate = settings.speculate
    is_drafter = isinstance(speculate, DraftModel | Proposer) and not isinstance(speculate, type)
    if not is_drafter and speculate not in ("auto", None):
        wanted = "'auto', None, a DraftModel or an object with a `propose` method"
        raise checks.invalid("speculate", wanted, speculate)
    if speculate is None and settings.draft_tokens:
        raise InvalidRequestError("draft_tokens has no effect with speculate=None: drop one.")
    return settings
