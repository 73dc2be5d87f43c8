"""The engines that are compared, behind one interface. Each module imports only its own engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..inputs import Prompted

OnTokens = Callable[[int], bool]
"""Is told how many tokens have just arrived, and returns True to stop early."""


class Engine(Protocol):
    """Loaded as `Engine(path, **options)`. It ignores end tokens, and drafts nothing."""

    description: str

    def stream(self, request: Prompted, sampled: bool, on_tokens: OnTokens) -> None: ...

    def batch(self, requests: Sequence[Prompted]) -> list[list[int]]:
        """The greedy output of each request, all submitted at once."""


@dataclass(frozen=True)
class Contender:
    engine: str
    """The class, as `module.Name` in this package."""
    package: str
    options: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    gguf_type: str | None = None
    bytes_per_weight: float = 2
    usual_workloads: tuple[str, ...] | None = None
    """What it runs unless workloads are named, where it is another mode of a listed engine."""


def _inproc(**details: Any) -> Contender:
    return Contender("inproc.Inproc", "inproc_llm", **details)


def _llama(gguf_type: str = "BF16", **details: Any) -> Contender:
    return Contender("llama.Llama", "llama_cpp", gguf_type=gguf_type, **details)


def _on_one_file(gguf_type: str, bits: float) -> dict[str, Contender]:
    """Our engine, and then llama.cpp's modes."""
    name = gguf_type.lower()
    file: dict[str, Any] = {"gguf_type": gguf_type, "bytes_per_weight": bits / 8}
    return {
        f"inproc-{name}": _inproc(**file),
        f"llama.cpp-{name}": _llama(**file),
        f"llama.cpp-{name}-no-flash": _llama(**file, options={"flash_attention": False}),
    }


CONTENDERS = {
    "inproc": _inproc(),
    "inproc-int8": _inproc(options={"quantize": "int8"}, bytes_per_weight=1),
    "inproc-int4": _inproc(options={"quantize": "int4"}, bytes_per_weight=4.625 / 8),
    "baseline": _inproc(),
    "inproc-avx2": _inproc(environment={"INPROC_LLM_CPU_ISA": "avx2"}),
    "transformers": Contender("hugging_face.Generate", "transformers"),
    "transformers-cb": Contender(
        "hugging_face.ContinuousBatching",
        "transformers",
        usual_workloads=("single", "prefill", "batch"),
    ),
    # Without bf16 instructions, torch multiplies many rows far faster in float32.
    "transformers-fp32": Contender(
        "hugging_face.Generate", "transformers", {"dtype": "float32"}, bytes_per_weight=4
    ),
    "transformers-cb-fp32": Contender(
        "hugging_face.ContinuousBatching",
        "transformers",
        {"dtype": "float32"},
        bytes_per_weight=4,
        usual_workloads=("single", "prefill", "batch"),
    ),
    "llama.cpp": _llama(),
    "llama.cpp-no-flash": _llama(
        options={"flash_attention": False}, usual_workloads=("single", "prefill", "long")
    ),
    "llama.cpp-f16": _llama("F16"),
    "llama.cpp-f16-no-flash": _llama(
        "F16", options={"flash_attention": False}, usual_workloads=("single", "prefill", "long")
    ),
    "llama.cpp-q8": _llama("Q8_0", bytes_per_weight=34 / 32),
    "llama.cpp-avx2": _llama(options={"avx2_only": True}),
    **_on_one_file("Q4_K_M", 4.9),
    **_on_one_file("Q4_0", 4.6),
    "vllm": Contender("vllm_offline.Vllm", "vllm"),
}
