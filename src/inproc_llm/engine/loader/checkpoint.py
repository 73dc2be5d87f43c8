"""Reads files of tensors, and says why one cannot be read."""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ...errors import ModelLoadError
from .mapped import TensorInFile, locate_tensors

_GIT_LFS_POINTER = b"version https://git-lfs"


def head_of(path: Path) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_GIT_LFS_POINTER))
    return b""


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """What differs once a file has been written again. None if there is no such file."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def unreadable(path: Path, reason: object) -> ModelLoadError:
    if head_of(path) == _GIT_LFS_POINTER:
        return ModelLoadError(
            f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there."
        )
    return ModelLoadError(f"{path} is truncated or damaged ({reason}). Download or save it again.")


def read_pickled(path: Path) -> Mapping[str, Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch's own message advises running the file's code.
        raise unreadable(path, "or it holds more than tensors, and those are not read") from error
    except Exception as error:  # torch raises many kinds.
        raise unreadable(path, error) from error
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in tensors.items()
    ):
        raise ModelLoadError(f"{path} does not hold a state dict: tensors by their names.")
    return tensors


def read_whole(path: Path) -> Mapping[str, Tensor]:
    """For a caller that keeps all tensors. `Checkpoint` would map the file once for each."""
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise unreadable(path, error) from error


class Checkpoint(Mapping[str, Tensor]):
    """The tensors in some safetensors files, read on demand."""

    def __init__(self, paths: list[Path]) -> None:
        self._located: dict[str, TensorInFile] = {}
        # Some are read long after the load, when the working directory may be another.
        self._stamps = {path.absolute(): stamp_of(path) for path in paths}
        for path in self._stamps:
            try:
                self._located |= locate_tensors(path)
            except (SafetensorError, OSError) as error:
                raise unreadable(path, error) from error

    def only(self, names: Iterable[str]) -> Checkpoint:
        """These tensors, and the files that hold them."""
        part = copy.copy(self)
        part._located = {name: self._located[name] for name in names}
        part._stamps = {one.path: self._stamps[one.path] for one in part._located.values()}
        return part

    def changed_file(self) -> Path | None:
        """A file that has been written again or removed since its header was read."""
        return next((path for path, old in self._stamps.items() if stamp_of(path) != old), None)

    def __getitem__(self, name: str) -> Tensor:
        return self._located[name].map()

    def __contains__(self, name: object) -> bool:
        return name in self._located

    def __iter__(self) -> Iterator[str]:
        return iter(self._located)

    def __len__(self) -> int:
        return len(self._located)
