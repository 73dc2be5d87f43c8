"""Facts about a loaded model that the layers above the engine need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ...errors import ModelLoadError, UnsupportedModelError
from ..ops.formats import QuantFormat

_ALWAYS_APPLIED = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_APPLIED_WHEN_SAMPLING = ("temperature", "top_p", "top_k", "min_p")


class ScoreHead(NamedTuple):
    """A classifier's last layer, in float32 on the CPU. A weight update writes it in place."""

    weight: Tensor
    """`[labels, hidden]`"""
    bias: Tensor | None


@dataclass(frozen=True)
class ModelInfo:
    name: str
    folder: Path | None
    config: Any
    """The transformers config."""
    context: int
    end_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    """The options that `generation_config.json` sets."""
    weight_digests: Mapping[str, bytes] = field(default_factory=dict)
    """The `tensor_digest` of each weight as it was loaded, by the model's name for it."""
    quantization: str | None = None
    """How quantised weights are stored, for people to read: "AWQ (int4)", or "int8" at load."""
    generates: bool = True
    """False without a language-model head. The embedding stands in, and its logits mean nothing."""
    score_head: ScoreHead | None = None
    """Of a sequence classifier or a reward model."""
    weight_corners: Mapping[str, Tensor | None] = field(default_factory=dict)
    """The `corner` of each weight, by which an update shows whether it has an adapter merged."""
    why_no_images: str | None = None
    """A sentence that names the model and the reason. None if it takes images."""


def describe(
    name: str, folder: Path | None, config: Any, generation: Mapping[str, Any], tokenizer: Any
) -> ModelInfo:
    text_config = config.get_text_config()
    # Each of the three sources omits an end token in some published model.
    ends = [
        generation.get("eos_token_id"),
        getattr(text_config, "eos_token_id", None),
        tokenizer.eos_token_id,
    ]
    listed = [token for end in ends for token in (end if isinstance(end, list) else [end])]
    if odd := [token for token in listed if token is not None and type(token) is not int]:
        raise ModelLoadError(f"An eos_token_id of {name} is {odd[0]!r}, which is not a token id.")
    return ModelInfo(
        name=name,
        folder=folder,
        config=config,
        context=_context(text_config),
        end_token_ids=frozenset(
            token for token in listed if token is not None and 0 <= token < text_config.vocab_size
        ),
        sampling_defaults=_sampling_defaults(generation),
    )


def describe_formats(scheme: str | None, formats: Counter[QuantFormat]) -> str | None:
    """`ModelInfo.quantization`, from how many weights each format has. The commonest is first."""
    names = ", ".join(dict.fromkeys(str(format) for format, _ in formats.most_common()))
    return f"{scheme} ({names})" if scheme and names else names or None


def _context(config: Any) -> int:
    context = getattr(config, "max_position_embeddings", None)
    if not isinstance(context, int) or context < 2:
        raise UnsupportedModelError(
            f"Model type {config.model_type!r} is not supported: its config gives no context "
            "length (max_position_embeddings)."
        )
    rotary = getattr(config, "rope_parameters", None) or {}
    # Users switch YaRN on by adding it to a config, and leave the stated context as it was.
    if rotary.get("rope_type") == "yarn" and rotary.get("factor"):
        context = max(context, int(rotary["original_max_position_embeddings"] * rotary["factor"]))
    return context


def _sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    samples = generation.get("do_sample")
    if samples not in (None, True, False):
        raise ModelLoadError(f"In generation_config.json: do_sample is {samples!r}, not a boolean.")
    names = _ALWAYS_APPLIED + (_APPLIED_WHEN_SAMPLING if samples else ())
    given = {name: generation[name] for name in names if generation.get(name) is not None}
    return {"temperature": 1.0, **given} if samples else given
