"""Tensors that are mapped one at a time are those that safetensors reads."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from inproc_llm.engine.loader.files import ModelFiles
from inproc_llm.engine.loader.mapped import locate_tensors


@pytest.mark.parametrize("padding", [0, 3])
def test_every_kind_of_tensor(padding, tmp_path):
    """Early writers did not align the data."""
    path, values = tmp_path / "model.safetensors", torch.arange(30.0).view(2, 3, 5)
    dtypes = (torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.int32, torch.bool)
    tensors = {str(dtype): values.to(dtype) for dtype in dtypes}
    save_file(tensors | {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 4)}, path, {"a": "b"})
    raw = path.read_bytes()
    length = int.from_bytes(raw[:8], "little")
    header = raw[8 : 8 + length] + b" " * padding
    assert json.loads(header)["__metadata__"]
    path.write_bytes(len(header).to_bytes(8, "little") + header + raw[8 + length :])
    expected, located = load_file(path), locate_tensors(path)
    assert located.keys() == expected.keys()
    for name, tensor in expected.items():
        found = located[name].map()
        assert found.dtype == tensor.dtype
        assert found.double().equal(tensor.double())


def test_an_adapters_many_tensors_share_a_mapping(tmp_path):
    """A mixture's adapter can have more tensors than a process may have mappings."""
    path = tmp_path / "adapter_model.safetensors"
    save_file({str(number): torch.full((4,), number) for number in range(50)}, path)
    tensors = dict(ModelFiles(tmp_path, None, None).adapter_tensors())
    assert Path("/proc/self/maps").read_text().count(str(path)) <= 1
    assert tensors["49"].tolist() == [49] * 4
