"""Finds a model's files, in a folder or on the hub, and reads its safetensors."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...errors import ModelLoadError

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]


class ModelFiles:
    """A model's folder. From the hub, weights are fetched last, once the config is accepted."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None, token: Any) -> None:
        self.name = os.fspath(model)
        self._token = token
        folder = Path(model).expanduser()
        self.on_hub = not (self.name and folder.is_dir())
        if not self.on_hub:
            if revision is not None:
                raise ModelLoadError(f"revision={revision!r} is for hub ids; {folder} is a folder.")
            self.folder = folder
        elif folder.is_file():
            raise ModelLoadError(
                f"{folder} is a file. Give the folder that holds config.json and the safetensors "
                "weights. GGUF files are not supported."
            )
        elif not isinstance(model, str) or model.startswith(("/", ".", "~")):
            raise ModelLoadError(f"The folder {folder} does not exist.")
        else:
            self.folder = self._download(revision, _SMALL_FILES)

    def read_json(self, name: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise ModelLoadError(f"Cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise ModelLoadError(f"{path} does not hold a JSON object.")
        return content

    def tensors(self) -> Checkpoint:
        index = {} if (self.folder / _SINGLE_FILE).exists() else self.read_json(_INDEX_FILE)
        shards = sorted(set(index.get("weight_map", {}).values())) or [_SINGLE_FILE]
        if self.on_hub and not all((self.folder / shard).exists() for shard in shards):
            # A snapshot's folder is named after its commit.
            self._download(self.folder.name, shards)
        if missing := [shard for shard in shards if not (self.folder / shard).exists()]:
            raise ModelLoadError(
                f"The weights of {self.name} are missing: {', '.join(missing)}. Only safetensors "
                "files are read; transformers' `save_pretrained` writes them."
            )
        return Checkpoint([self.folder / shard for shard in shards])

    def _download(self, revision: str | None, patterns: list[str]) -> Path:
        try:
            folder = huggingface_hub.snapshot_download(
                self.name,
                revision=revision,
                token=self._token,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
            )
        except Exception as error:  # The hub's errors share no base class.
            raise ModelLoadError(
                f"{self.name!r} is not a folder, and could not be fetched from the Hugging Face "
                f"hub (a private or gated model needs `token=`): {error}"
            ) from error
        return Path(folder)


class Checkpoint(Mapping[str, Tensor]):
    """The tensors in some safetensors files, read on demand."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self._path_of: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, framework="pt") as file:
                    self._path_of.update(dict.fromkeys(file.keys(), path))
            except (SafetensorError, OSError) as error:
                raise ModelLoadError(
                    f"{path} is truncated or damaged ({error}). Download or save it again."
                ) from error

    def __getitem__(self, name: str) -> Tensor:
        # Mapped afresh for each tensor: pages of a file that stays mapped count as our memory.
        with safe_open(self._path_of[name], framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._path_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._path_of)

    def __len__(self) -> int:
        return len(self._path_of)
