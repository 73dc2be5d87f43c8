"""The parts of the check, their order, and the sizes that they run at. It imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..report import Figures

Checks = Iterator[tuple[str, Callable[[], Figures | None]]]
"""What a part yields. Each check is run before the next is asked for, and fails by raising."""
OURS, GENERATE, CONTINUOUS = "inproc", "transformers", "transformers-cb"
PART_NAMES = (
    "kernels",
    "formats",
    "families",
    "features",
    "speculation",
    "parity",
    OURS,
    "options",
    "int4-lora",
    "large",
    "draft-cost",
    CONTINUOUS,
    GENERATE,
    "times",
)
TARGET_MODEL = "Qwen3-4B"


def _qwen3(layers: int, hidden: int, mlp: int, heads: int, **others: int) -> dict[str, int]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
    shared = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936}
    return {**sizes, "num_attention_heads": heads, **shared, **others}


_LARGE_MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        **_qwen3(48, 2048, 6144, 32, num_key_value_heads=4, moe_intermediate_size=768),
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        **_qwen3(24, 2880, 2880, 64, head_dim=64, vocab_size=201_088, sliding_window=128),
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "Qwen3.5-9B": {
        "model_type": "qwen3_5_text",
        **_qwen3(32, 4096, 12_288, 16, num_key_value_heads=4, head_dim=256, vocab_size=248_320),
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
_TINY = _qwen3(2, 32, 64, 2, num_key_value_heads=1, head_dim=16, vocab_size=30_080)
_TINY_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
}


@dataclass(frozen=True)
class Scale:
    name: str
    device: str
    models: Mapping[str, Mapping[str, int]]
    large_models: Mapping[str, Mapping[str, Any]]
    shrink: int
    """Divides the lengths and the numbers of requests, except in workloads of one request."""
    seconds: float
    """For the whole check."""
    patience: float
    """Multiplies each part's time limit."""

    @property
    def on_card(self) -> bool:
        return self.device == "cuda"


FULL = Scale(
    "full",
    "cuda",
    {TARGET_MODEL: _qwen3(36, 2560, 9728, 32), "Qwen3-0.6B": _qwen3(28, 1024, 3072, 16)},
    _LARGE_MODELS,
    shrink=1,
    seconds=885,
    patience=1,
)
DRY_RUN = Scale(
    "dry",
    "cpu",
    {"tiny": _TINY},
    {
        "tiny gpt-oss": {**_LARGE_MODELS["gpt-oss-20b"], **_TINY, "num_local_experts": 4},
        "tiny Qwen3.5": {**_LARGE_MODELS["Qwen3.5-9B"], **_TINY, **_TINY_HYBRID},
    },
    shrink=32,
    seconds=3600,
    patience=10,
)
SCALES = {scale.name: scale for scale in (FULL, DRY_RUN)}


class Part(NamedTuple):
    name: str
    seconds: float
    model: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.model}".strip()


def phases(scale: Scale, wanted: Collection[str]) -> list[list[Part]]:
    """The parts of a phase run at once, so only those that time nothing share one.

    If time runs out, it is the peers that go unmeasured.
    """
    checks = ("kernels", "formats", "families", "features", "speculation")
    together = [Part(name, 180) for name in checks]
    alone = [Part(name, 120, model) for model in scale.models for name in ("parity", OURS)]
    alone += [Part(name, 120, next(iter(scale.models))) for name in ("options", "int4-lora")]
    alone += [Part("large", 120, model) for model in scale.large_models]
    hybrids = [name for name, sizes in scale.large_models.items() if "linear_key_head_dim" in sizes]
    alone += [Part("draft-cost", 120, model) for model in (next(iter(scale.models)), *hybrids)]
    alone += [Part(name, 150, model) for model in scale.models for name in (CONTINUOUS, GENERATE)]
    together, alone = (
        [part for part in parts if part.name in wanted]
        for parts in (together, [*alone, Part("times", 120)])
    )
    if any(part.model in scale.models for part in alone):
        together.append(Part("checkpoints", 150))
    return [[Part("machine", 60)], together, *([part] for part in alone)]


@dataclass(frozen=True)
class Context:
    """What a part is given, in its own process."""

    scale: Scale
    folder: Path
    model: str
    started: float
    """When the process was started, by `time.time`."""
    warnings: list[str] = field(default_factory=list)
    """The engine's. One that a check does not take out fails it: fallbacks are faults here."""

    @property
    def model_folder(self) -> Path:
        return self.folder / self.model

    def load(self, folder: Path, **settings: Any) -> Any:
        from inproc_llm import LLM

        backend = "auto" if self.scale.on_card else "reference"
        return LLM(folder, **{"device": self.scale.device, "backend": backend, **settings})


class CheckResult(NamedTuple):
    part: Part
    check: str
    error: str | None
    figures: Figures
