"""What a PEFT adapter's config and tensors mean."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ...errors import ModelLoadError, UnsupportedModelError

# PEFT adds variants often, so a key that is set and is in neither list is refused.
_APPLIED_KEYS = frozenset(
    {
        "peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha",
        "use_rslora", "rank_pattern", "alpha_pattern", "use_dora", "init_lora_weights",
        "trainable_token_indices",
    }
)  # fmt: skip
# These matter only in training, or the tensors show their effect.
_NEUTRAL_KEYS = frozenset(
    {
        "auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout",
        "target_modules", "exclude_modules", "target_parameters", "layers_to_transform",
        "layers_pattern", "modules_to_save", "modules_to_tie", "target_modules_to_tie",
        "ensure_weight_tying", "bias", "lora_bias", "fan_in_fan_out", "megatron_config",
        "megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config",
        "astra_config", "lora_ga_config", "velora_config", "unsloth_fixed",
    }
)  # fmt: skip
# The initialisations that leave the base's weights as they were.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
# What PEFT and DDP put before a path, and what torch.compile, FSDP and checkpointing put anywhere.
_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.)*base_model\.model\."
    r"|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_LORA_TENSOR = re.compile(
    r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(\.weight)?"
)
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class LoraModule:
    """One module's update, `scale * b @ a`."""

    a: Tensor
    b: Tensor
    magnitudes: Tensor | None
    """With DoRA: the norm that each output's weights get."""
    bias: Tensor | None
    is_embedding: bool


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter before it is fitted to a model. Its keys are paths in transformers."""

    source: str
    """What errors call it."""
    config: Mapping[str, Any]
    modules: dict[str, LoraModule]
    token_rows: dict[str, Tensor]
    """For an embedding, the rows that replace those of its trainable tokens."""
    whole: dict[str, Tensor]
    """Parameters that it holds in full: `modules_to_save`, biases, and saved embeddings."""
    scales: Mapping[str, float] = field(default_factory=dict)
    """Those of a live model's modules, which its user may have changed."""

    @property
    def changed_base(self) -> str | None:
        """The initialisation that changed the base's weights, such as PiSSA, if there was one."""
        init = self.config.get("init_lora_weights")
        return None if init in _PLAIN_INITS else f"init_lora_weights={init!r}"

    @property
    def shapes(self) -> dict[str, tuple[int, float]]:
        """Each module's rank and first scale, which decide how `changed_base` changed it."""
        stated = replace(self, scales={})
        ranks = {path: len(module.a) for path, module in self.modules.items()}
        return {path: (rank, stated.scale(path, rank)) for path, rank in ranks.items()}

    def scale(self, path: str, rank: int, parameter: str | None = None) -> float:
        """`parameter` is the name of the module's, if the adapter targets that."""
        if path in self.scales:
            return self.scales[path]
        key = without_base_layer(path) + (f".{parameter}" if parameter else "")
        patterns = self.config.get("alpha_pattern") or {}
        matches = (alpha for end, alpha in patterns.items() if re.match(rf"(.*\.)?({end})$", key))
        alpha: float = next(matches, self.config["lora_alpha"])
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def token_ids(self, path: str) -> list[int]:
        """The trainable tokens of an embedding."""
        listed = self.config.get("trainable_token_indices") or []
        if isinstance(listed, Mapping):
            listed = next((ids for end, ids in listed.items() if path.endswith(end)), [])
        return list(listed)


def check_config(source: str, config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise UnsupportedModelError(
            f"{source} is a PEFT adapter of the type {kind}, and only LoRA is supported. Merge it "
            "with `merge_and_unload()`, and load the result as a model."
        )
    for key, value in config.items():
        if value and key not in _APPLIED_KEYS | _NEUTRAL_KEYS:
            raise UnsupportedModelError(
                f"{source} sets {key}={value!r}, a variant of LoRA that is not supported."
            )
    patterns = config.get("alpha_pattern") or {}
    if not isinstance(patterns, Mapping):
        raise ModelLoadError(f"The alpha_pattern of {source} is {patterns!r}, and not a dict.")
    for alpha in (config.get("lora_alpha"), *patterns.values()):
        if not isinstance(alpha, int | float) or not math.isfinite(alpha):
            raise ModelLoadError(f"A lora_alpha of {source} is {alpha!r}, and not a number.")
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ModelLoadError(
                f"{pattern!r} in the alpha_pattern of {source} is not a regex: {error}."
            ) from None


def parse_adapter(
    source: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    scales: Mapping[str, float] | None = None,
) -> PeftAdapter:
    """From a checked config, and tensors under the names that `save_pretrained` gives them."""
    by_module: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    token_rows, whole = {}, {}
    for key, tensor in tensors.items():
        name = _WRAPPERS.sub("", key)
        if tensor.is_meta or not tensor.is_floating_point():
            held = "is offloaded" if tensor.is_meta else f"holds {tensor.dtype}"
            raise ModelLoadError(f"{name} of {source} {held}, so it cannot be copied.")
        if found := _LORA_TENSOR.fullmatch(name):
            by_module[found[1]][found[2]] = tensor
        elif name.endswith(_TOKEN_ROWS):
            token_rows[name.removesuffix(_TOKEN_ROWS)] = tensor
        else:
            whole[name] = tensor
    if not tensors:
        raise ModelLoadError(f"{source} holds no tensors. Was it saved from a sharded model?")
    is_dora = bool(config.get("use_dora"))
    modules = {path: _module(source, path, own, is_dora) for path, own in by_module.items()}
    own_scales = {_WRAPPERS.sub("", path): scale for path, scale in (scales or {}).items()}
    return PeftAdapter(source, config, modules, token_rows, whole, own_scales)


def without_base_layer(path: str) -> str:
    """PEFT puts the module that it wraps under this name, and wrappers can nest."""
    return re.sub(r"(\.token_adapter)?\.base_layer(?![^.])", "", path)


def _module(source: str, path: str, tensors: Mapping[str, Tensor], is_dora: bool) -> LoraModule:
    is_embedding = "embedding_A" in tensors
    needed = ["embedding_A", "embedding_B"] if is_embedding else ["A.weight", "B.weight"]
    for leaf in needed + ["magnitude_vector"] * is_dora:
        if leaf not in tensors:
            raise ModelLoadError(f"{path}.lora_{leaf} is missing from {source}.")
    a, b = (tensors[leaf] for leaf in needed)
    vectors = tensors.get("magnitude_vector"), tensors.get("B.bias")
    is_pair = a.ndim == b.ndim == 2 and len(a) == b.shape[1] > 0
    if not is_pair or any(one is not None and one.shape != (len(b),) for one in vectors):
        shapes = ", ".join(f"lora_{leaf} {tuple(one.shape)}" for leaf, one in tensors.items())
        raise ModelLoadError(f"In {source}, the tensors of {path} do not fit together: {shapes}.")
    return LoraModule(a, b, *vectors, is_embedding)
