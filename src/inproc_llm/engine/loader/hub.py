"""Brings a hub model's files into the local cache, with one request if they are there already."""

from __future__ import annotations

import glob
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import RevisionNotFoundError
from tqdm.std import TqdmDefaultWriteLock, tqdm

from ...errors import ModelLoadError

logger = logging.getLogger(__name__)

_SMALL_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_PATIENCE_SECONDS = 5
"""With a cached copy to fall back on, a silent network is not waited for any longer."""


def is_small_file(name: str) -> bool:
    """Whether a file may belong to the config or the tokenizer, and so is fetched up front."""
    return name.endswith(_SMALL_SUFFIXES) and "/" not in name.removeprefix(
        "additional_chat_templates/"
    )


def cached_folder(name: str, revision: str | None) -> Path | None:
    """The cache's copy of a model, if it has one. The hub is not asked."""
    config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


class _NoBar(tqdm):  # type: ignore[misc]
    # Even a hidden bar would start a thread for good, and fix multiprocessing's start method.
    monitor_interval = 0
    _lock = TqdmDefaultWriteLock.th_lock

    def __init__(self, *args: Any, name: str | None = None, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


class HubModel:
    """One commit of a model, with its small files at hand in `folder`."""

    def __init__(self, name: str, revision: str | None, token: Any) -> None:
        self._name, self._revision, self._token = name, revision, token
        self.files: Sequence[str] = ()
        """The names of all files in the commit. Empty if the hub could not be used."""
        self._hub_error: str | None = None
        cached = None
        try:
            cached = cached_folder(name, revision)
            self.folder, self.files = self._newest(revision, cached)
        except Exception as error:  # The hub's errors share no base class.
            if cached is None or isinstance(error, RevisionNotFoundError):
                raise self._failure(error) from error
            logger.info("Using the cached copy of %s: %s", name, error)
            self.folder, self._hub_error = cached, str(error)
        self._replaces_cached = cached not in (None, self.folder)

    def fetch(self, files: Sequence[str]) -> None:
        missing = [file for file in files if not (self.folder / file).exists()]
        if missing and self._hub_error is not None:
            raise ModelLoadError(
                f"The weights of {self._name} are not in the local cache, and could not be "
                f"fetched from the Hugging Face hub: {self._hub_error}"
            )
        if wanted := [file for file in missing if file in self.files]:
            try:
                self._download(self.folder.name, wanted)
            except Exception as error:
                raise self._failure(error) from error
        if self._replaces_cached and all((self.folder / file).exists() for file in files):
            self._adopt_commit()

    def _adopt_commit(self) -> None:
        """Point the cache's branch at the new commit, which asking for a file by branch does."""
        try:
            huggingface_hub.hf_hub_download(
                self._name, "config.json", revision=self._revision, token=self._token
            )
        except Exception as error:
            logger.info("Offline loads of %s will use the older copy: %s", self._name, error)

    def _newest(self, revision: str | None, cached: Path | None) -> tuple[Path, list[str]]:
        patience = _PATIENCE_SECONDS if cached else None
        info = huggingface_hub.model_info(
            self._name, revision=revision, token=self._token, timeout=patience
        )
        files = [file.rfilename for file in info.siblings or ()]
        small = list(filter(is_small_file, files))
        # A snapshot's folder is named after its commit.
        if cached and cached.name == info.sha and all((cached / file).exists() for file in small):
            return cached, files
        # Asking by branch would point the cache at the new commit before any file has come, and
        # so lose the cached copy if the hub then refuses.
        wanted = info.sha if cached else revision
        # A cache that transformers filled lacks a few small files. Its user regards the model as
        # downloaded, so they are fetched without a progress bar.
        return self._download(wanted, small or ["config.json"], tqdm_class=_NoBar), files

    def _download(self, revision: str | None, files: Sequence[str], **options: Any) -> Path:
        patterns = list(map(glob.escape, files))
        folder = huggingface_hub.snapshot_download(
            self._name, revision=revision, token=self._token, allow_patterns=patterns, **options
        )
        return Path(folder)

    def _failure(self, error: Exception) -> ModelLoadError:
        return ModelLoadError(
            f"{self._name!r} is not a folder, and could not be fetched from the Hugging Face hub "
            f"(a private or gated model needs `token=`): {error}"
        )
