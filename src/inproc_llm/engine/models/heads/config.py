"""Reads the configs of trained heads, in the layouts in which they are published."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ....errors import InvalidRequestError, ModelLoadError, UnsupportedModelError
from ...ops.request_table import MAX_DRAFT
from ..base import Model
from ..config import LayerShape, ModelConfig, read_model_config
from ..hf_config import SIZES, LlamaConfig, check_sizes

_T = TypeVar("_T")

# The variant that each class of a head's config stands for.
_VARIANTS = {
    **dict.fromkeys(("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"), "eagle3"),
    **dict.fromkeys(("Qwen3Eagle3Model", "Eagle3Qwen3ForCausalLM"), "eagle3"),
    **dict.fromkeys(("Eagle3DraftModel", "Eagle3Speculator"), "eagle3"),
    "DFlashDraftModel": "dflash",
    **dict.fromkeys(("DSparkDraftModel", "Qwen3DSparkModel", "DFlashQwen3DSparkModel"), "dspark"),
}
_CLASS_OF_A_HEAD = re.compile(
    r"Eagle3|LMEagle|EagleLlama|DFlash|DSpark|DraftModel$|Speculator|Medusa"
)
# Settings that change a head's equations, each with the values that we implement.
_ONLY = {
    "projector_type": (None, "dspark"),
    "markov_head_type": (None, "vanilla"),
    "input_embedding_scale": (None, 1),
    "output_multiplier": (None, 1),
    "final_logit_softcapping": (None, 0),
    "partial_rotary_factor": (None, 1),
    "use_aux_hidden_state": (None, True),
    "parallel_drafting": (None, False),
    "shift_label": (None, False),
    "use_swa": (None, False),
    "is_neox_style": (None, True),
}
_EAGLE_LAYERS = "eagle_aux_hidden_state_layer_ids"
_ADVICE = {
    "partial_rotary_factor": "Some trainers copy it from the target's config, and yet rotate whole "
    "heads. If this one did, set it to 1 in the head's config.json."
}


@dataclass(frozen=True)
class HeadConfig:
    layers: ModelConfig
    aux_layers: tuple[int, ...]
    """The target's hidden states that it reads, numbered as in transformers."""
    target_hidden_size: int
    draft_vocab_size: int


@dataclass(frozen=True)
class Eagle3Config(HeadConfig):
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool


@dataclass(frozen=True)
class DFlashConfig(HeadConfig):
    block_size: int
    mask_token_id: int
    sample_from_anchor: bool
    """Whether row `j` of a block drafts the token after its position, and not the one at it."""
    causal: tuple[bool, ...]
    """For each layer."""
    markov_rank: int
    """Of DSpark's bias from the token before. DFlash has 0."""


def head_variant(raw: Mapping[str, Any]) -> str | None:
    """What kind of head the content of a config.json describes. None for a model of its own."""
    if stated := raw.get("speculators_model_type"):
        return str(stated)
    classes = raw.get("architectures")
    for name in map(str, classes if isinstance(classes, list) else ()):
        if _CLASS_OF_A_HEAD.search(name):
            return _VARIANTS.get(name, name)
    if "dflash_config" in raw:
        return "dflash"
    # The first EAGLE-3 heads call themselves Llama models.
    return "eagle3" if "draft_vocab_size" in raw else None


def read_head_config(
    raw: Mapping[str, Any], name: str, target: Model, target_name: str, target_type: str
) -> Eagle3Config | DFlashConfig:
    """Raises unless we implement the head, and it was made for a model of the target's shape."""
    variant = head_variant(raw)
    if variant not in ("eagle3", "dflash", "dspark"):
        raise UnsupportedModelError(
            f"{name} is a drafting head of the kind {variant!r}, which is not supported. "
            "EAGLE-3, DFlash and DSpark heads are."
        )
    if stated := raw.get("quantization_config"):
        method = stated.get("quant_method") if isinstance(stated, dict) else None
        raise UnsupportedModelError(
            f"The head {name} is quantised ({str(method or 'unnamed').upper()}), which is not "
            "supported. Load the unquantised head, with DraftModel's `quantize=` if need be."
        )
    fields = _Fields(raw, name)
    read = _read_eagle3 if variant == "eagle3" else _read_dflash
    config = read(fields, target.layer_count, target_type)
    # Where both are stated, the second counts only the layers that are read.
    layer_count = fields.size("target_num_hidden_layers", fields.size("num_target_layers", 0))
    sizes = {
        "hidden size": (config.target_hidden_size, target.hidden_size),
        "vocabulary size": (config.layers.vocab_size, target.vocab_size),
        "layer count": (layer_count or target.layer_count, target.layer_count),
    }
    faults = [
        f"a {what} of {ours:,}, not {its:,}" for what, (ours, its) in sizes.items() if ours != its
    ]
    if not all(0 <= layer <= target.layer_count for layer in config.aux_layers):
        faults.append(f"hidden states {list(config.aux_layers)}, of 0 to {target.layer_count}")
    if faults:
        raise InvalidRequestError(
            f"The head {name} was trained for another model than {target_name}: it expects "
            f"{', and '.join(faults)}. Choose a head for this model, or train one."
        )
    return config


class _Fields:
    """A config's settings by name. Each layout nests some of them under a key of its own."""

    def __init__(self, raw: Mapping[str, Any], name: str) -> None:
        self.raw, self.name = raw, name
        layer = self._part(raw, "transformer_layer_config") or raw
        parts = (self._part(raw, key) for key in ("eagle_config", "dflash_config"))
        rotary = self._part(layer, "rope_parameters") | self._part(layer, "rope_scaling")
        if any(isinstance(value, dict) for value in rotary.values()):
            raise self.unsupported("rotary settings for each type of layer")
        self._values = {**rotary, **layer, **raw}
        for part in parts:
            self._values |= part
        if raw.get(_EAGLE_LAYERS):  # The two places count layers differently.
            self._values[_EAGLE_LAYERS] = raw[_EAGLE_LAYERS]
        for key, allowed in _ONLY.items():
            if self.get(key) not in allowed:
                raise self.unsupported(f"{key}={self.get(key)!r}", _ADVICE.get(key, ""))
        self.layers = self._read_layers(layer)

    def get(self, key: str, default: Any = None) -> Any:
        return default if self._values.get(key) is None else self._values[key]

    def flag(self, key: str, default: bool = False) -> bool:
        return self._checked(key, self.get(key, default), bool)

    def size(self, key: str, default: int | None = None, least: int = 0) -> int:
        if (size := self._checked(key, self.get(key, default), int)) < least:
            raise self.invalid(key, size)
        return size

    def layer_ids(self, key: str, offset: int) -> tuple[int, ...]:
        ids = self._checked(key, self.get(key, []), list)
        return tuple(self._checked(key, layer, int) + offset for layer in ids)

    def invalid(self, key: str, value: Any) -> ModelLoadError:
        return ModelLoadError(f"Cannot use the config.json of {self.name}: {key} is {value!r}.")

    def unsupported(self, what: str, advice: str = "") -> UnsupportedModelError:
        message = f"The head {self.name} has {what}, which is not supported. {advice}"
        return UnsupportedModelError(message.rstrip())

    def _checked(self, key: str, value: Any, kind: type[_T]) -> _T:
        if type(value) is not kind:
            raise self.invalid(key, value)
        return value

    def _part(self, config: Mapping[str, Any], key: str) -> dict[str, Any]:
        return self._checked(key, config.get(key) or {}, dict)

    def _read_layers(self, layer: Mapping[str, Any]) -> ModelConfig:
        """Every head has Llama's layers. Its tensors tell whether they have Qwen3's norms too."""
        own = (*LlamaConfig.__annotations__, "rope_theta", "rope_scaling")
        for key in (*SIZES, "head_dim"):
            self.size(key, 1, least=1)
        if type(eps := self.get("rms_norm_eps", 1)) not in (int, float) or not eps > 0:
            raise self.invalid("rms_norm_eps", eps)
        try:
            given = {key: copy.deepcopy(layer[key]) for key in own if layer.get(key) is not None}
            config = LlamaConfig.from_dict(given)
            check_sizes(config, self.name)
            layers = read_model_config(config)
        except (ModelLoadError, UnsupportedModelError):
            raise
        except Exception as error:  # transformers raises many kinds.
            raise ModelLoadError(f"Cannot use the config.json of {self.name}: {error}") from error
        kinds = self.get("layer_types") or ["full_attention"] * len(layers.layers)
        if not isinstance(kinds, list) or len(kinds) < len(layers.layers):
            raise self.invalid("layer_types", kinds)
        shapes = []
        for kind in kinds[: len(layers.layers)]:
            if kind not in ("full_attention", "sliding_attention"):
                raise self.unsupported(f"a layer of the type {kind!r}")
            window = self.size("sliding_window") if kind == "sliding_attention" else 0
            shapes.append(LayerShape(window, None, None))
        return replace(layers, layers=tuple(shapes))


def _read_eagle3(fields: _Fields, layer_count: int, target_type: str) -> Eagle3Config:
    layers, key = fields.layers, _EAGLE_LAYERS
    if len(layers.layers) != 1:
        raise fields.unsupported(f"{len(layers.layers)} layers of EAGLE-3")
    stated = fields.layer_ids(key, 0)
    # SpecForge counts the layers whose output is read, except in some of its heads for gpt-oss.
    counts_inputs = fields.raw.get(key) or (target_type == "gpt_oss" and layer_count in stated)
    aux_layers = (
        fields.layer_ids(key, 0 if counts_inputs else 1)
        or fields.layer_ids("target_layer_ids", 1)
        or (2, layer_count // 2, layer_count - 3)
    )
    return Eagle3Config(
        layers=layers,
        aux_layers=aux_layers,
        target_hidden_size=fields.size("target_hidden_size", layers.hidden_size),
        draft_vocab_size=fields.size("draft_vocab_size", layers.vocab_size, least=1),
        # Heads of the speculators layout had it before their configs could say so.
        norm_before_residual=fields.flag(
            "norm_before_residual", "speculators_model_type" in fields.raw
        ),
        norm_before_fc=fields.flag("norm_before_fc"),
        fc_norm=fields.flag("fc_norm"),
        norm_output=fields.flag("norm_output"),
    )


def _read_dflash(fields: _Fields, layer_count: int, target_type: str) -> DFlashConfig:
    layers, depth = fields.layers, len(fields.layers.layers)
    # With none stated, the authors spread one for each layer from the second to the third last.
    spread = [round(1 + n * (layer_count - 4) / (depth - 1)) for n in range(depth) if depth > 1]
    aux_layers = (
        fields.layer_ids("aux_hidden_state_layer_ids", 0)
        or fields.layer_ids("target_layer_ids", 1)
        or tuple(layer + 1 for layer in spread or [layer_count // 2])
    )
    is_dspark = head_variant(fields.raw) == "dspark" or fields.get("projector_type") == "dspark"
    # speculators always states it, since the release that first let the anchor's row draft.
    is_unstated_on = is_dspark and "speculators_model_type" not in fields.raw
    from_anchor = is_unstated_on and not fields.flag("dspark_bonus_anchor")
    windows_are_causal = not fields.flag("sliding_window_non_causal")
    config = DFlashConfig(
        layers=layers,
        aux_layers=aux_layers,
        target_hidden_size=fields.size("target_hidden_size", layers.hidden_size),
        draft_vocab_size=fields.size("draft_vocab_size", layers.vocab_size, least=1),
        block_size=fields.size("block_size", 16),
        mask_token_id=fields.size("mask_token_id"),
        sample_from_anchor=fields.flag("sample_from_anchor", from_anchor),
        causal=tuple(
            fields.flag("is_causal", fields.flag("causal", layer.window > 0 and windows_are_causal))
            for layer in layers.layers
        ),
        markov_rank=fields.size("markov_rank", 0),
    )
    if not 2 - config.sample_from_anchor <= config.block_size <= MAX_DRAFT:
        raise fields.unsupported(f"block_size={config.block_size}")
    if config.mask_token_id >= layers.vocab_size:
        raise fields.invalid("mask_token_id", config.mask_token_id)
    return config
