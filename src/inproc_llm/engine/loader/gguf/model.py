"""A model in a GGUF file, or in the parts of a split one."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....errors import ModelLoadError, UnsupportedModelError
from ...models.hf_config import read_config
from ...models.stored import StoredMatrix
from ..files import ModelFiles
from .blocks import BLOCK_TYPES, FLOAT_TYPES
from .config import check_kind, llama3_rotary, model_config, sampling_defaults
from .header import Header, TensorInfo, check_tensors, read_header
from .names import ROPE_FREQS, Placed, place_tensors
from .tokenizer import build_tokenizer, check_tokenizer, end_token_ids, special_ids


class GgufModel:
    """Made from the header alone. A file on the hub is fetched when its weights are wanted."""

    def __init__(self, files: ModelFiles, own_tokenizer: bool) -> None:
        """`own_tokenizer` says whether the file's tokenizer will be used."""
        self._files = files
        self._header = header = _read_parts(files)
        raw = model_config(header)
        self._placed = place_tensors(header, raw)
        if own_tokenizer:
            check_tokenizer(header)
        self.generation = sampling_defaults(header) | {"eos_token_id": end_token_ids(header)}
        for name, (info, _) in self._placed.items():
            if info.type in BLOCK_TYPES and len(info.shape) == 1:
                raise UnsupportedModelError(f"{header.path} has the vector {name} in {info.type}.")
        if divisors := self._placed.pop(ROPE_FREQS, None):
            values = _peek(files, divisors.info).double().numpy()
            raw["rope_parameters"] = llama3_rotary(raw["rope_parameters"], values, header)
        ids = special_ids(header)
        raw |= {f"{name}_token_id": ids[name] for name in ("bos", "eos", "pad")}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(raw))
            self.config = read_config(Path(folder), raw, files.name, trust_remote_code=False)

    @property
    def dtype(self) -> torch.dtype:
        """That of the file's 16-bit matrices. A quantised file seldom has any: then bfloat16."""
        types = {info.type for info, _ in self._placed.values()}
        if types == {"F32"}:
            return torch.float32
        return torch.float16 if "F16" in types and "BF16" not in types else torch.bfloat16

    @property
    def bits(self) -> int | None:
        """The fewest that a quantised weight has. None if the file has only floats."""
        types = {info.type for info, _ in self._placed.values()} & BLOCK_TYPES.keys()
        return min((BLOCK_TYPES[name].format.bits for name in types), default=None)

    def tokenizer(self) -> Any:
        return build_tokenizer(self._header)

    def tensors(self) -> Mapping[str, Tensor]:
        self._files.fetch(self._files.gguf)
        return _Floats({n: one for n, one in self._placed.items() if one.info.type in FLOAT_TYPES})

    def matrices(self) -> Mapping[str, StoredMatrix]:
        self._files.fetch(self._files.gguf)
        return {n: _stored(one) for n, one in self._placed.items() if one.info.type in BLOCK_TYPES}


def read_own_tokenizer(files: ModelFiles) -> Any:
    """Only the tokenizer, for `tokenizer=`. The weights are neither fetched nor checked."""
    with files.open(files.gguf[0]) as (file, size):
        header = read_header(file, size, files.folder / files.gguf[0])
    check_tokenizer(header)
    return build_tokenizer(header)


class _Floats(Mapping[str, Tensor]):
    """The tensors that are not quantised, read on demand."""

    def __init__(self, placed: Mapping[str, Placed]) -> None:
        self._placed = placed

    def __getitem__(self, name: str) -> Tensor:
        return _read_floats(self._placed[name])

    def __contains__(self, name: object) -> bool:
        return name in self._placed

    def __iter__(self) -> Iterator[str]:
        return iter(self._placed)

    def __len__(self) -> int:
        return len(self._placed)


def _read_parts(files: ModelFiles) -> Header:
    """The first part's metadata, with the tensors of all."""
    parts: list[Header] = []
    for name in files.gguf:
        with files.open(name) as (file, size):
            parts.append(read_header(file, size, files.folder / name))
        if parts[-1].get("split.no", int, 0) == 0:  # The other parts have no metadata.
            check_kind(parts[-1])
        check_tensors(parts[-1], size)
    first = parts[0]
    tensors = {name: info for part in parts for name, info in part.tensors.items()}
    count = first.get("split.count", int, 1) or 1
    if count != len(parts):
        raise ModelLoadError(
            f"{first.path} is from a model in {count} parts, but its name does not say so. The "
            f"parts' names must end in -00001-of-{count:05}.gguf, and so on."
        )
    total = first.get("split.tensors.count", int, len(tensors))
    numbers = [part.get("split.no", int, 0) for part in parts]
    sizes = {total, len(tensors), sum(len(part.tensors) for part in parts)}
    if numbers != list(range(count)) or len(sizes) > 1:
        raise ModelLoadError(f"The parts of {first.path} do not belong together. Fetch them again.")
    return replace(first, tensors=tensors)


def _peek(files: ModelFiles, info: TensorInfo) -> Tensor:
    """A vector, without fetching the file that holds it."""
    with files.open(info.path.relative_to(files.folder).as_posix()) as (file, _):
        file.seek(info.start)
        return torch.frombuffer(bytearray(file.read(info.row_bytes)), dtype=FLOAT_TYPES[info.type])


def _in_order(outputs: int, head: int) -> Tensor:
    """The file's row for each of transformers' outputs."""
    return torch.arange(outputs).view(-1, head // 2, 2).mT.flatten()


def _read_floats(placed: Placed) -> Tensor:
    info, head = placed
    values = torch.from_numpy(info.read(0, info.rows)).view(FLOAT_TYPES[info.type]).view(info.shape)
    return values[_in_order(len(values), head)] if head else values


def _stored(placed: Placed) -> StoredMatrix:
    info, head = placed
    blocks, (outputs, inputs) = BLOCK_TYPES[info.type], info.shape
    matrix = StoredMatrix(
        blocks.format,
        (outputs, inputs),
        lambda part: blocks.repack(info.read(part.start, part.stop), inputs),
    )
    return matrix.select(_in_order(outputs, head)) if head else matrix
