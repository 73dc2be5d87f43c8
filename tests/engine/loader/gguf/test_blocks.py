"""Every type of GGUF block, against the `gguf` package's own reading of it."""

import gguf
import numpy as np
import pytest
import torch

from inproc_llm.engine.loader.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, TYPE_NAMES
from tests.gguf_files import TYPES, dequantize


def test_types_have_the_numbers_of_the_gguf_package():
    assert {kind.value: kind.name for kind in gguf.GGMLQuantizationType} == TYPE_NAMES
    assert {*FLOAT_TYPES, *BLOCK_TYPES} == {*TYPES}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("outputs", "blocks"), [(1, 1), (37, 3)])
@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_any_bytes_are_repacked_without_loss_in_about_as_many(kind, outputs, blocks):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = np.random.default_rng(0).integers(0, 256, (outputs, blocks * size), np.uint8)
    expected = torch.from_numpy(dequantize(data, kind))
    rows = BLOCK_TYPES[kind].repack(data.flatten(), blocks * weights)
    torch.testing.assert_close(rows.dequantize(), expected, rtol=0, atol=0, equal_nan=True)
    held = sum(part.nbytes for part in (rows.codes, *rows.scales) if part is not None)
    assert held <= 1.03 * data.nbytes
