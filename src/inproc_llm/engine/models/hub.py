"""Brings a hub model's files into the local cache, with one request if they are there already."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import RevisionNotFoundError

from ...errors import ModelLoadError

_SMALL_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_PATIENCE_SECONDS = 5
"""With a cached copy to fall back on, a silent network is not waited for any longer."""


def is_small_file(name: str) -> bool:
    """Whether it may belong to the config or the tokenizer."""
    return name.endswith(_SMALL_SUFFIXES) and "/" not in name.removeprefix(
        "additional_chat_templates/"
    )


class HubModel:
    """One commit of a model, with its small files at hand in `folder`."""

    def __init__(self, name: str, revision: str | None, token: Any) -> None:
        self._name, self._token = name, token
        self.files: Sequence[str] = ()
        """All that the commit holds. Empty if the hub could not be asked."""
        cached = None
        try:
            config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
            cached = Path(config).parent if isinstance(config, str) else None
            info = huggingface_hub.model_info(
                name, revision=revision, token=token, timeout=_PATIENCE_SECONDS if cached else None
            )
        except Exception as error:  # The hub's errors share no base class.
            if cached is None or isinstance(error, RevisionNotFoundError):
                raise self._failure(error) from error
            self.folder = cached
            return
        self.files = [file.rfilename for file in info.siblings or ()]
        small = list(filter(is_small_file, self.files))
        # A snapshot's folder is named after its commit.
        if cached and cached.name == info.sha and all((cached / file).exists() for file in small):
            self.folder = cached
        else:
            self.folder = self._download(revision, small or ["config.json"])

    def fetch(self, files: Sequence[str]) -> None:
        missing = [file for file in files if not (self.folder / file).exists()]
        if missing and not self.files:
            raise ModelLoadError(
                f"The weights of {self._name} are not in the local cache, and the hub cannot be "
                "reached. Load it once while online."
            )
        if wanted := [file for file in missing if file in self.files]:
            self._download(self.folder.name, wanted)

    def _download(self, revision: str | None, files: Sequence[str]) -> Path:
        try:
            folder = huggingface_hub.snapshot_download(
                self._name,
                revision=revision,
                token=self._token,
                allow_patterns=list(map(glob.escape, files)),
            )
        except Exception as error:
            raise self._failure(error) from error
        return Path(folder)

    def _failure(self, error: Exception) -> ModelLoadError:
        return ModelLoadError(
            f"{self._name!r} is not a folder, and could not be fetched from the Hugging Face hub "
            f"(a private or gated model needs `token=`): {error}"
        )
