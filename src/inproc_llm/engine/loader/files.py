"""Finds a model's files, in a folder or on the hub."""

from __future__ import annotations

import codecs
import contextlib
import fnmatch
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from torch import Tensor

from ...errors import ModelLoadError
from .checkpoint import Checkpoint, head_of, read_pickled, read_whole
from .gguf_choice import choose, holds_only_gguf, parts_of, split_choice
from .hub import HubModel, cached_folder, is_small_file

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_PICKLED_FILE = "pytorch_model.bin"
_AUTOGPTQ_FILE = "gptq_model-*g.safetensors"
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# What Windows editors and PowerShell write.
_MARKED_ENCODINGS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class ModelFiles:
    """A model's files, in a local folder or in the hub's cache.

    For a hub model, the weights are fetched last, once the config is accepted.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None,
        token: Any,
        gguf_file: Any = None,
        *,
        finds_gguf: bool = True,
    ) -> None:
        """Without `finds_gguf`, a GGUF file counts only if it is named."""
        self.name = os.fspath(model)
        self._hub: HubModel | None = None
        self.gguf: list[str] = []
        """If the model is in a GGUF file: its name in `folder`, or those of its parts."""
        place, wanted = split_choice(model, gguf_file)
        self.folder = Path(os.path.expanduser(place))
        if not self.name:
            raise ModelLoadError("The model's name is empty. Give a hub id or a folder.")
        if os.path.exists(self.folder) and revision is not None:
            kind = "folder" if self.folder.is_dir() else "file"
            raise ModelLoadError(
                f"revision={revision!r} is for hub ids; {self.folder} is a {kind}."
            )
        if os.path.isfile(self.folder):
            if wanted or not _is_gguf_file(self.folder):
                raise ModelLoadError(
                    f"{self.folder} is a file. Give the folder that holds config.json and the "
                    "weights, or a GGUF file alone."
                )
            self.folder, self.gguf = self.folder.parent, parts_of(self.folder.name)
            return

        def is_gguf(names: Collection[str]) -> bool:
            return wanted is not None or (finds_gguf and holds_only_gguf(names))

        if not os.path.isdir(self.folder):
            if place.lower().endswith(".gguf") and (_looks_like_path(place) or "/" not in place):
                raise ModelLoadError(
                    f"The file {self.folder} does not exist. For one on the hub, give the hub id, "
                    "and the file's name as `gguf_file=`."
                )
            if not isinstance(model, str) or _looks_like_path(place):
                raise ModelLoadError(f"The folder {self.folder} does not exist.")
            self._hub = HubModel(place, revision, token, is_gguf)
            self.folder = self._hub.folder
        names = _names_within(self.folder, self._hub)
        if is_gguf(names):
            self.gguf = choose(names, wanted, place, self._hub.why_offline if self._hub else "")

    @property
    def holds_only_adapter(self) -> bool:
        if self.gguf or not self._has("adapter_config.json"):
            return False
        return not (self._has(_SINGLE_FILE, _INDEX_FILE) or self._has(*self._shards()))

    def fetch(self, names: Sequence[str]) -> None:
        if self._hub is not None:
            self._hub.fetch(names)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[tuple[IO[bytes], int]]:
        """A file to read a little of, and its size. One on the hub is not downloaded for that."""
        path = self.folder / name
        if self._hub is not None and name in self._hub.files and not path.exists():
            with self._hub.open(name) as opened:
                yield opened
            return
        try:
            with path.open("rb") as file:
                yield file, path.stat().st_size
        except FileNotFoundError as error:
            note = self._hub.why_offline if self._hub else ""
            raise ModelLoadError(f"{name}, a part of {self.name}, is missing.{note}") from error
        except OSError as error:
            raise ModelLoadError(f"Cannot read {path}: {error}") from error

    def read_json(self, name: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes())  # Given bytes, it detects the encoding.
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise ModelLoadError(f"Cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise ModelLoadError(f"{path} does not hold a JSON object.")
        return content

    def read_config(self) -> dict[str, Any]:
        """The content of config.json. Empty for a GGUF file, which has its own."""
        if self.gguf:
            return {}
        if self.holds_only_adapter:
            base = self.read_json("adapter_config.json").get("base_model_name_or_path")
            raise ModelLoadError(
                f"{self.name} holds only an adapter (LoRA or the like) for {base!r}, and a whole "
                f"model is needed here. Save that of `peft.AutoPeftModelForCausalLM.from_pretrained"
                f"({self.name!r}).merge_and_unload()`."
            )
        if config := self.read_json("config.json"):
            return config
        inner = sorted([*self.folder.glob("*/config.json"), *self.folder.glob("*/*/config.json")])
        hint = f" Did you mean {inner[-1].parent}?" if inner else ""
        raise ModelLoadError(
            f"{self.name} has no config.json, so it is not a model's folder.{hint}"
        )

    @contextlib.contextmanager
    def as_plain_text(self) -> Iterator[Path]:
        """The folder, or a copy of its small files without byte order marks, for transformers.

        transformers rejects a mark in JSON, and would put a template's mark in every prompt.
        """
        paths = [path for path in self.folder.glob("*") if is_small_file(path.name)]
        encodings = {path: _marked_encoding(path) for path in paths if path.is_file()}
        if not any(encodings.values()):
            yield self.folder
            return
        with tempfile.TemporaryDirectory() as copy:
            for path in self.folder.glob("additional_chat_templates"):
                shutil.copytree(path, Path(copy, path.name))
            for path, encoding in encodings.items():
                content = path.read_bytes()
                try:
                    plain = content.decode(encoding).encode() if encoding else content
                except UnicodeError as error:
                    raise ModelLoadError(f"Cannot read {path}: {error}") from error
                Path(copy, path.name).write_bytes(plain)
            yield Path(copy)

    def tensors(self, or_pickled: bool = False) -> Mapping[str, Tensor]:
        """`or_pickled` also takes torch's own format, in which some heads are published."""
        if or_pickled and self._has(_PICKLED_FILE) and not self._has(_SINGLE_FILE, _INDEX_FILE):
            self.fetch([_PICKLED_FILE])
            return read_pickled(self.folder / _PICKLED_FILE)
        shards = [_SINGLE_FILE] if self._has(_SINGLE_FILE) else self._shards()
        self.fetch(shards)
        if missing := [shard for shard in shards if not (self.folder / shard).exists()]:
            raise ModelLoadError(
                f"The weights of {self.name} are missing: {', '.join(missing)}. Only safetensors "
                "files are read; transformers' `save_pretrained` writes them."
            )
        return Checkpoint([self.folder / shard for shard in shards])

    def adapter_tensors(self) -> Mapping[str, Tensor]:
        name = next(filter(self._has, _ADAPTER_FILES), None)
        if name is None:
            note = self._hub.why_offline if self._hub else ""
            raise ModelLoadError(f"{self.name} has no {_ADAPTER_FILES[0]}.{note}")
        self.fetch([name])
        path = self.folder / name
        return read_pickled(path) if path.suffix == ".bin" else read_whole(path)

    def _shards(self) -> list[str]:
        if not self._has(_INDEX_FILE):
            # Shards list their own tensors, so an index that was not copied does no harm.
            shards = sorted(fnmatch.filter(self._names(), "model-*-of-*.safetensors"))
            named = fnmatch.filter(self._names(), _AUTOGPTQ_FILE)
            return shards or (named if len(named) == 1 else [_SINGLE_FILE])
        files = self.read_json(_INDEX_FILE).get("weight_map")
        if not isinstance(files, dict) or {type(name) for name in files.values()} != {str}:
            raise ModelLoadError(f"{self.folder / _INDEX_FILE} has no `weight_map` of file names.")
        return sorted(set(files.values()))

    def _names(self) -> set[str]:
        at_hand = {path.name for path in self.folder.glob("*")}
        return at_hand.union(self._hub.files if self._hub else ())

    def _has(self, *names: str) -> bool:
        return not self._names().isdisjoint(names)


def weights_at_hand(
    model: str | os.PathLike[str], revision: str | None, gguf_file: Any = None
) -> list[Path]:
    """The files on this machine that a load is likely to read. Nothing is checked or fetched."""
    place, wanted = split_choice(model, gguf_file)
    path = Path(os.path.expanduser(place))
    if path.is_file():
        return list(map(path.with_name, parts_of(path.name))) if _is_gguf_file(path) else []
    folder = path if path.is_dir() else cached_folder(place, revision)
    if folder is None:
        return []
    if wanted or holds_only_gguf(_names_within(folder)):
        return [folder / name for name in choose(_names_within(folder), wanted, place)]
    single = folder / _SINGLE_FILE
    return [single] if single.is_file() else sorted(folder.glob("model*.safetensors"))


def _names_within(folder: Path, hub: HubModel | None = None) -> set[str]:
    """The parts of a large GGUF file often have a folder of their own."""
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    return {path.relative_to(folder).as_posix() for path in paths}.union(hub.files if hub else ())


def _is_gguf_file(path: Path) -> bool:
    # Ollama keeps its files without a suffix.
    return path.suffix.lower() == ".gguf" or head_of(path).startswith(b"GGUF")


def _looks_like_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or "\\" in name


def _marked_encoding(path: Path) -> str | None:
    head = head_of(path)
    return next((name for mark, name in _MARKED_ENCODINGS.items() if head.startswith(mark)), None)
