"""Brings a hub model's files into the local cache, with one request if they are there already."""

from __future__ import annotations

import contextlib
import glob
import io
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError, RevisionNotFoundError
from tqdm.std import TqdmDefaultWriteLock, tqdm

from ...errors import LLMError, ModelLoadError

logger = logging.getLogger(__name__)

_SMALL_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_PATIENCE_SECONDS = 5
"""With a cached copy to fall back on, a silent network is not waited for any longer."""
_BYTES_PER_REQUEST = 2 << 20


def is_small_file(name: str) -> bool:
    """Whether a file may belong to the config or the tokenizer, and so is fetched up front."""
    return name.endswith(_SMALL_SUFFIXES) and "/" not in name.removeprefix(
        "additional_chat_templates/"
    )


def cached_folder(name: str, revision: str | None) -> Path | None:
    """The cache's copy of a model, if it has one. The hub is not asked."""
    for file in ("config.json", "adapter_config.json"):
        config = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
        if isinstance(config, str):
            return Path(config).parent
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, local_files_only=True, allow_patterns=[]
        )
    except LocalEntryNotFoundError:
        return None
    return Path(folder) if any(Path(folder).rglob("*.gguf")) else None


class _NoBar(tqdm):  # type: ignore[misc]
    # Even a hidden bar would start a thread for good, and fix multiprocessing's start method.
    monitor_interval = 0
    _lock = TqdmDefaultWriteLock.th_lock

    def __init__(self, *args: Any, name: str | None = None, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


class HubModel:
    """One commit of a model, with its small files at hand in `folder`."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        token: Any,
        is_gguf: Callable[[Collection[str]], bool],
    ) -> None:
        """`is_gguf` says, from the files' names, if a GGUF file is wanted. It needs no other."""
        self._name, self._revision, self._token = name, revision, token
        self._is_gguf = is_gguf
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
        # Without a cached copy, fetching the small files has pointed the branch here already.
        self._replaces_cached = cached != self.folder and (bool(cached) or is_gguf(self.files))

    @property
    def why_offline(self) -> str:
        """A sentence to add to an error about the files, if only the cached ones are known."""
        if self._hub_error is None:
            return ""
        return f" Only the local cache was searched, since the hub failed: {self._hub_error}"

    @contextlib.contextmanager
    def open(self, file: str) -> Iterator[tuple[IO[bytes], int]]:
        """A file of which only what is read is transferred, and its size."""
        commit = self.folder.name
        try:
            url = huggingface_hub.hf_hub_url(self._name, file, revision=commit)
            size = huggingface_hub.get_hf_file_metadata(url, token=self._token).size
            hub: Any = huggingface_hub.HfFileSystem(token=self._token, skip_instance_cache=True)
            with hub.open(f"{self._name}@{commit}/{file}", size=size, cache_type="none") as raw:
                # Its own reads are too slow for a vocabulary's many short strings.
                yield io.BufferedReader(raw, _BYTES_PER_REQUEST), raw.size
        except LLMError:
            raise
        except Exception as error:
            raise self._failure(error) from error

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
            self._adopt_commit(files[0])

    def _adopt_commit(self, file: str) -> None:
        """Point the cache's branch at the new commit, which asking for a file by branch does."""
        self._replaces_cached = False
        try:
            huggingface_hub.hf_hub_download(
                self._name, file, revision=self._revision, token=self._token
            )
        except Exception as error:
            logger.info("Offline loads of %s will use the older copy: %s", self._name, error)

    def _newest(self, revision: str | None, cached: Path | None) -> tuple[Path, list[str]]:
        patience = _PATIENCE_SECONDS if cached else None
        info = huggingface_hub.model_info(
            self._name, revision=revision, token=self._token, timeout=patience
        )
        files = [file.rfilename for file in info.siblings or ()]
        if self._is_gguf(files):
            own = f"models--{self._name.replace('/', '--')}"
            cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
            snapshots = cached.parent if cached else cache / own / "snapshots"
            return snapshots / str(info.sha), files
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
