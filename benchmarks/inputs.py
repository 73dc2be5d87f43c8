"""The models that benchmarks run, and their random requests."""

from __future__ import annotations

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

SMOL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
CACHE = Path(__file__).parent.parent / ".cache"
SAMPLED: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
# Vocabularies keep their control tokens at either end.
_ORDINARY_IDS = (256, 30_000)


class Prompted(NamedTuple):
    prompt: list[int]
    output_tokens: int


def random_request(rng: random.Random, prompt_tokens: int, output_tokens: int) -> Prompted:
    return Prompted([rng.randrange(*_ORDINARY_IDS) for _ in range(prompt_tokens)], output_tokens)


def random_batch(rng: random.Random, count: int = 32, shrink: int = 1) -> list[Prompted]:
    """Requests of 64 to 256 tokens in and 32 to 128 out. Only the ids depend on `rng`."""
    lengths = random.Random(0)
    return [
        random_request(rng, lengths.randint(64, 256) // shrink, lengths.randint(32, 128) // shrink)
        for _ in range(count)
    ]


def model_folder(model: str) -> Path:
    """The files of a folder, a hub id, or a size of SmolLM2 such as "360M"."""
    if Path(model).expanduser().is_dir():
        return Path(model).expanduser()
    from huggingface_hub import snapshot_download, utils

    utils.disable_progress_bars()
    wanted = ["*.json", "*.jinja", "*.txt", "*.safetensors"]
    folder = snapshot_download(SMOL.get(model, model), allow_patterns=wanted, ignore_patterns="*/*")
    return Path(folder)


@dataclass(frozen=True)
class ModelSize:
    """Counts of numbers, whatever their type."""

    weights: int
    read_per_token: int
    """All weights but an embedding table that is only looked up."""
    kv_per_token: int

    @classmethod
    def of(cls, folder: Path) -> ModelSize:
        counts = {}
        for path in folder.glob("*.safetensors"):
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            counts |= {name: math.prod(entry["shape"]) for name, entry in header.items()}
        weights = sum(counts.values())
        looked_up = counts.get("model.embed_tokens.weight", 0) if "lm_head.weight" in counts else 0
        config = json.loads((folder / "config.json").read_text())
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        kv = 2 * config["num_hidden_layers"] * config.get("num_key_value_heads", heads) * head_size
        return cls(weights, weights - looked_up, kv)
