"""Where each tensor lies in a safetensors file, so that it can be mapped on its own.

The pages of a file that stays mapped count as our memory. Opening it again for each tensor would
parse the header each time, which takes 0.1 s where a mixture's quantised experts fill it.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

_LENGTH_BYTES = 8


class TensorInFile(NamedTuple):
    path: Path
    start: int
    end: int
    dtype: torch.dtype
    shape: list[int]

    def map(self) -> Tensor:
        """Nothing is read until it is used, and the mapping ends with the tensor."""
        file = torch.from_file(str(self.path), False, self.end, dtype=torch.uint8, device="cpu")
        raw = file[self.start :]
        if self.start % self.dtype.itemsize:
            raw = raw.clone()
        return raw.view(self.dtype).view(self.shape)


def locate_tensors(path: Path) -> dict[str, TensorInFile]:
    """Raises `SafetensorError` for a file that is truncated or damaged."""
    with safe_open(path, framework="pt") as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        entries, first = {name: header[name] for name in checked.keys()}, file.tell()  # noqa: SIM118
        examples = {entry["dtype"]: name for name, entry in entries.items()}
        dtypes = {kind: checked.get_tensor(name).dtype for kind, name in examples.items()}
    located = {}
    for name, entry in entries.items():
        start, end = (first + offset for offset in entry["data_offsets"])
        located[name] = TensorInFile(path, start, end, dtypes[entry["dtype"]], entry["shape"])
    return located
