"""Random adapters, and a record of which version each name has held."""

from __future__ import annotations

import json
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

from inproc_llm import LLM
from inproc_llm.engine.core import EngineCore
from inproc_llm.engine.lora.layout import adaptable_layers

from .caller import Caller
from .calls import LORA_NAMES

# Each version's rank, the share of the layers that it adapts, and whether it is DoRA.
_VERSIONS = ((4, 1.0, False), (4, 1.0, False), (1, 0.5, False), (17, 0.7, False), (3, 0.7, True))


def _module_shapes(core: EngineCore) -> dict[str, tuple[int, int]]:
    return {
        part.name: (part.module_outputs, linear.in_features)
        for layers in adaptable_layers(core.model.weights)
        for linear in layers
        for part in linear.parts
    }


def save_versions(llm: LLM, parent: Path) -> list[Path]:
    """Write PEFT folders that fit the model, whatever its family and its weights' format."""
    shapes = llm._runtime.engine._call(_module_shapes).result()
    generator, folders = torch.Generator().manual_seed(0), []
    for number, (rank, share, dora) in enumerate(_VERSIONS):
        tensors = {}
        for module in random.Random(number).sample(sorted(shapes), round(share * len(shapes))):
            (outputs, inputs), key = shapes[module], f"base_model.model.{module}.lora_"
            tensors[f"{key}A.weight"] = torch.randn(rank, inputs, generator=generator) / inputs**0.5
            tensors[f"{key}B.weight"] = torch.randn(outputs, rank, generator=generator) / rank**0.5
            if dora:
                tensors[f"{key}magnitude_vector"] = 1 + torch.rand(outputs, generator=generator)
        folders.append(parent / f"version-{number}")
        folders[-1].mkdir()
        save_file(tensors, folders[-1] / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank / 2, "use_dora": dora}
        (folders[-1] / "adapter_config.json").write_text(json.dumps(config))
    return folders


class Adapters:
    """Loads, replaces and unloads the adapters of one engine, while others call it.

    A call may have run with any version that its adapter's name held while the call was open.
    """

    def __init__(
        self, caller: Caller, folders: list[Path], seed: int, counts: Counter[str]
    ) -> None:
        self._caller, self._folders, self._counts = caller, folders, counts
        self._rng = random.Random(seed)
        # A version is listed before its load begins, and counts as settled once that has returned.
        self._history: dict[str, list[str | None]] = {name: [None] for name in LORA_NAMES}
        self._settled = dict.fromkeys(LORA_NAMES, 0)

    def watch(self, name: str | None) -> Callable[[], set[str | None]]:
        """A function for the versions that `name` has held since now. None is a time with none."""
        if name is None:
            return set
        history, first = self._history[name], self._settled[name]
        return lambda: set(history[first:])

    def change_one(self) -> None:
        name = self._rng.choice(LORA_NAMES)
        unloads = self._history[name][-1] is not None and self._rng.random() < 0.2
        self._set(name, None if unloads else self._rng.choice(self._folders))

    def load_all(self) -> None:
        for name in LORA_NAMES:
            self._set(name, self._rng.choice(self._folders))

    def unload_all(self) -> None:
        for name in self._caller.llm.loras:
            self._set(name, None)

    def _set(self, name: str, folder: Path | None) -> None:
        history = self._history[name]
        change = "unloaded" if folder is None else "replaced" if history[-1] else "loaded"
        history.append(folder and folder.name)
        self._caller.set_lora(name, folder, remotely=self._rng.random() < 0.5)
        self._settled[name] = len(history) - 1
        self._counts[f"adapters {change}"] += 1
