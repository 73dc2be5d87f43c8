import gguf
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from inproc_llm.engine.ops import quantization
from inproc_llm.engine.ops.formats import INT8, MXFP4, Scales
from inproc_llm.engine.ops.quantization import QuantizedRows
from inproc_llm.engine.ops.rounding import INT4, quantize
from inproc_llm.engine.ops.types import LinearWeight


def random_weights(outputs, inputs):
    return torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("inputs", [1, 127, 128, 129, 300])
def test_int8_is_within_half_a_step_of_each_group(inputs):
    weights = random_weights(5, inputs)
    weights[1, 0], weights[2] = 1e4, 0
    errors = (quantize(weights, INT8).dequantize() - weights).abs()
    for error, group in zip(errors.split(128, dim=1), weights.split(128, dim=1), strict=True):
        assert (error <= group.abs().amax(dim=1, keepdim=True) / 253.9).all()


def test_int4_is_closer_than_q4_0_and_q4_1():
    weights = random_weights(16, 960) * torch.logspace(-6, 3, 16)[:, None]
    found = (quantize(weights, INT4).dequantize() - weights).norm(dim=1)
    for kind in (gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q4_1):
        theirs = gguf.dequantize(gguf.quantize(weights.numpy(), kind), kind)
        assert (found < (torch.from_numpy(theirs) - weights).norm(dim=1)).all()


@pytest.mark.parametrize("inputs", [1, 31, 257, 300])
def test_int4_keeps_zeros_constants_and_outliers(inputs):
    weights = random_weights(4, inputs)
    weights[1, 0], weights[2], weights[3] = 1e4, 0, -0.37
    errors = (quantize(weights, INT4).dequantize() - weights).abs()
    assert (errors <= weights.abs().amax(dim=1, keepdim=True) / 10).all()


def test_mxfp4_expands_as_in_transformers_and_packs_again():
    codes = torch.arange(256, dtype=torch.uint8).repeat(2).view(8, 64)
    scales = torch.arange(32, dtype=torch.uint8).view(8, 4) * 7 + 10
    blocks = codes.view(1, 8, 4, 16)
    expected = convert_moe_packed_tensors(blocks, scales[None], dtype=torch.float32)[0].T
    assert QuantizedRows(MXFP4, 128, codes, Scales(scales)).dequantize().equal(expected)
    assert quantize(expected, MXFP4).dequantize().equal(expected)


def test_mxfp4_rounds_to_the_nearest_level():
    weights = torch.zeros(2, 32)
    weights[0, :6] = torch.tensor([5.9, -4.9, 2.6, 0.2, -0.3, 1.3])
    found = quantize(weights, MXFP4).dequantize()
    assert found[0, :6].tolist() == [6, -4, 3, 0, -0.5, 1.5]
    assert not found[1].any()


def test_a_product_in_blocks_equals_the_whole(monkeypatch):
    monkeypatch.setattr(quantization, "_BLOCK_WEIGHTS", 1)
    rows = quantize(random_weights(100, 40), INT8)
    x, bias = random_weights(3, 40), torch.arange(100.0)
    found = quantization.linear(
        x, LinearWeight(rows.codes, bias, 100, 40, INT8, rows.scales), 10, 85
    )
    expected = x @ rows.dequantize().T + bias
    torch.testing.assert_close(found, expected[:, 10:95])
