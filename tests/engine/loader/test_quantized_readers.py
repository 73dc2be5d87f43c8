"""Each scheme's reader on single layers, and on checkpoints that it must refuse."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import CompressedTensorsConfig

from inproc_llm import LLM, ModelLoadError, UnsupportedModelError
from inproc_llm.engine.loader.fingerprint import Digesting
from inproc_llm.engine.loader.quantized import read_scheme
from inproc_llm.engine.ops import quantization
from inproc_llm.engine.ops.formats import INT8, QuantFormat
from tests.engine.loader.test_load import edit
from tests.families import rewrite
from tests.quantized import SCHEMES, awq, compressed, fp8, gptq, save_quantized

WEIGHT = torch.randn(160, 288, generator=torch.Generator().manual_seed(0))


def read_layer(tensors, config):
    scheme = read_scheme({"quantization_config": config}, "tiny")
    rest, matrices = scheme.split({f"layer.{name}": value for name, value in tensors.items()})
    assert not rest
    return matrices["layer.weight"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_range_of_outputs_is_what_the_tool_reads(scheme, monkeypatch):
    tensors, expected, config = SCHEMES[scheme](WEIGHT)
    assert (expected - WEIGHT).std() < 0.15
    matrix, digests = read_layer(tensors, config), set()
    # Only NVFP4's scale is rounded: we multiply by the reciprocal of what its tool divides by.
    exact = {"atol": 0, "rtol": 3e-7 if scheme == "nvfp4" else 0}
    for outputs in (torch.arange(3, 5), torch.arange(13, 160), torch.tensor([140, 7, 129])):
        torch.testing.assert_close(matrix.select(outputs).dequantize(), expected[outputs], **exact)
    for weights_at_once in (2**21, 1):
        monkeypatch.setattr(quantization, "_BLOCK_WEIGHTS", weights_at_once)
        read = Digesting({}, {"layer": matrix})
        torch.testing.assert_close(read.matrices["layer"].dequantize(), expected, **exact)
        digests.add(read.digests()["layer"])
    assert len(digests) == 1


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_that_lacks_a_part_or_a_row_is_refused(scheme):
    tensors, expected, config = SCHEMES[scheme](WEIGHT)
    optional = ("g_idx", "input_scale", "input_global_scale", "input_zero_point")
    for name in tensors.keys() - optional:
        lacking = {f"layer.{key}": value for key, value in tensors.items() if key != name}
        shorter = tensors[name][:-1] if tensors[name].ndim else tensors[name].expand(2)
        for damaged in (lacking, lacking | {f"layer.{name}": shorter}):
            try:
                _, matrices = read_scheme({"quantization_config": config}, "tiny").split(damaged)
            except ModelLoadError:
                continue
            # The model then misses the matrix, or finds it misshapen.
            assert all(matrix.shape != expected.shape for matrix in matrices.values()), name


def test_gptq_v1_with_a_zero_point_of_zero():
    """GPTQModel subtracts one from every field of a word at once, which borrows."""
    tensors, _, config = gptq(WEIGHT, symmetric=False, version=2)
    tensors["qzeros"] &= ~0x0F00F00F
    expected = read_layer(tensors, config).dequantize()
    tensors["qzeros"] = (tensors["qzeros"].long() - 0x11111111).int()
    assert read_layer(tensors, config | {"checkpoint_format": "gptq"}).dequantize().equal(expected)


def test_act_order_must_fill_each_group():
    tensors, _, config = gptq(WEIGHT, act_order=True)
    tensors["g_idx"][0] = (tensors["g_idx"][0] + 1) % 9
    with pytest.raises(ModelLoadError, match=r"layer\.g_idx does not put 32 inputs in each group"):
        read_layer(tensors, config)


def test_compressed_tensors_with_g_idx():
    """Its newest version neither writes nor reads this, so the formula is the oracle."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    tensors, unordered, config = compressed(WEIGHT, "W4A16", group_size=32)
    groups = torch.randperm(288, generator=torch.Generator().manual_seed(0)).int() // 32
    codes = unpack_from_int32(tensors["weight_packed"], 4, WEIGHT.shape)
    matrix = read_layer(tensors | {"weight_g_idx": groups}, config)
    assert matrix.dequantize().equal(codes * tensors["weight_scale"][:, groups])
    unset = read_layer(tensors | {"weight_g_idx": torch.full_like(groups, -1)}, config)
    assert unset.dequantize().equal(unordered)


def test_groups_and_blocks_of_other_sizes():
    for tensors, expected, config in (gptq(WEIGHT, group=96), fp8(WEIGHT, block=[64, 256])):
        assert read_layer(tensors, config).dequantize().equal(expected)
    with pytest.raises(ModelLoadError, match=r"weight_scale_inv has the shape \(3, 2\), which"):
        read_layer(tensors, config | {"weight_block_size": [128, 128]})


@pytest.mark.parametrize("maker", [awq, gptq])
def test_a_layer_whose_groups_the_config_does_not_state(maker):
    """As AutoRound saves a layer that its `layer_config` gives a group size of its own."""
    tensors, expected, config = maker(WEIGHT, group=32)
    assert read_layer(tensors, config | {"group_size": 128}).dequantize().equal(expected)


def test_unstated_gptq_groups_are_not_guessed():
    """Two groups of 160 inputs could be 80 and 80, or 128 and 32."""
    tensors, _, config = gptq(WEIGHT[:, :160], group=80)
    config["group_size"], tensors["g_idx"] = 32, torch.arange(160) // 128
    with pytest.raises(ModelLoadError, match="g_idx does not put 80 inputs in each group"):
        read_layer(tensors, config)
    del tensors["g_idx"]
    with pytest.raises(ModelLoadError, match="which its config's groups do not give"):
        read_layer(tensors, config)


def test_older_spellings_that_transformers_reads_as_compressed_tensors():
    tensors, expected, config = compressed(WEIGHT, "FP8_BLOCK")
    config["config_groups"]["all"]["weights"]["block_structure"] = "128x128"
    for stated in (config, {"quantization_config": config, "sparsity_config": None}):
        theirs = CompressedTensorsConfig.from_dict(stated).quantization_config
        assert theirs.config_groups["all"].weights.block_structure == [128, 128]
        assert read_layer(tensors, stated).dequantize().equal(expected)


@pytest.mark.parametrize("scheme", ["fp8-blocks", "ct-fp8-dynamic", "w8a8", "gptq-8"])
def test_eight_bits_with_published_scales_run_as_those_with_float32_ones(scheme):
    """Qwen's and llm-compressor's scales are in bfloat16. The GPU's loop for them takes float32."""
    tensors, _, config = SCHEMES[scheme](WEIGHT)
    [name] = [name for name in tensors if "scale" in name]
    narrow = read_layer(tensors | {name: tensors[name].bfloat16()}, config)
    wide = read_layer(tensors | {name: tensors[name].bfloat16().float()}, config)
    assert narrow.format in (INT8, QuantFormat("e4m3", 8, 128))
    assert narrow.dequantize().equal(wide.dequantize())


def test_compressed_tensors_that_were_saved_uncompressed():
    tensors, _, config = compressed(WEIGHT, "W4A16", group_size=32)
    with pytest.raises(UnsupportedModelError, match="save_compressed=False"):
        read_layer({"weight": WEIGHT, "weight_scale": tensors["weight_scale"]}, config)


def integers(**weights):
    group = {"weights": {"type": "int", "num_bits": 4, "group_size": 128, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}}


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"quant_method": "modelopt"}, "modelopt"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ in the layout 'gemv'"),
        ({"quant_method": "awq", "w_bit": 3}, "AWQ in 3 bits"),
        ({"quant_method": "awq", "group_size": 24}, "AWQ in groups of 24"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ in 3 bits"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 2}}}, "GPTQ in 2 bits"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "GPTQ in the format 'marlin'"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "GPTQ packed in int16"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 in the format 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, "FP8 in blocks of [8, 8]"),
        ({"load_in_8bit": True}, "bitsandbytes in 8 bits (LLM.int8)"),
        (integers(num_bits=3), "compressed-tensors in 3 bits"),
        (integers(group_size=8), "compressed-tensors in groups of 1 x 8"),
        (integers() | {"format": "marlin-24"}, "compressed-tensors in the format 'marlin-24'"),
        (integers() | {"transform_config": {"R1": {}}}, "'transform_config' in its config"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "GPTQ and 'rotation' in its config"),
        ({"quant_method": "awq", "meta": {"rotation": "random"}}, "'rotation' in its config"),
        ({"quant_method": "gptq", "adapter": {"name": "lora"}}, "'adapter' in its config"),
        (integers() | {"sparsity_config": {"format": "sparse-bitmask"}}, "and a sparsity_config"),
        (
            {"quantization_config": integers(), "sparsity_config": {"format": "sparse-bitmask"}},
            "and a sparsity_config",
        ),
    ],
)
def test_a_variant_is_refused_from_the_config_alone(stated, words, tmp_path):
    config = {"model_type": "llama", "quantization_config": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedModelError, match=re.escape(words) + ", which is not supported"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    "stated",
    ["awq", {"quant_method": "gptq", "group_size": "128"}, integers() | {"config_groups": [1]}],
)
def test_a_malformed_config_is_named(stated):
    with pytest.raises(ModelLoadError, match="quantization_config of tiny"):
        read_scheme({"quantization_config": stated}, "tiny")


def test_weights_that_are_only_pruned_need_no_reader():
    pruned = {"compression_config": {"sparsity_config": {"format": "dense"}}}
    assert read_scheme(pruned, "tiny") is None


def test_act_order_is_refused_early_where_experts_must_share_a_matrix():
    stated = {"quantization_config": {"quant_method": "gptq", "desc_act": True}}
    assert read_scheme({"model_type": "qwen3_moe", **stated}, "tiny").has_act_order
    with pytest.raises(UnsupportedModelError, match=r"act-order in Qwen3\.5's experts"):
        read_scheme({"model_type": "qwen3_5_moe", **stated}, "tiny")


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_only_what_changes_nothing_may_go_unused(model_type, tmp_path, make_llm, caplog):
    save_quantized(tmp_path, "gptq", model_type, num_hidden_layers=1)
    tensors, layer = load_file(tmp_path / "model.safetensors"), "model.layers.0"
    harmless = {
        f"{layer}.mlp.down_proj.bias": torch.zeros(128),
        f"{layer}.self_attn.k_scale": torch.ones(()),
    }
    rewrite(tmp_path, tensors | harmless, lambda old: old)
    make_llm(tmp_path)
    assert "unused" not in caplog.text
    for name in (f"{layer}.mlp.down_proj.bias", f"{layer}.mlp.act.scales"):
        rewrite(tmp_path, tensors | {name: torch.ones(128)}, lambda old: old)
        with pytest.raises(UnsupportedModelError, match=f"would not be used, such as {name}"):
            LLM(tmp_path)


def test_a_damaged_checkpoint_is_named(tmp_path):
    save_quantized(tmp_path, "awq", num_hidden_layers=1)
    edit(tmp_path / "config.json", intermediate_size=128)
    with pytest.raises(ModelLoadError, match=r"gate_proj\.weight has the shape \(160, 128\)"):
        LLM(tmp_path)
    edit(tmp_path / "config.json", quantization_config={"quant_method": "gptq", "group_size": 32})
    with pytest.raises(ModelLoadError, match=r"qweight has the shape .*, not \(any, 128\)"):
        LLM(tmp_path)
    edit(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(ModelLoadError, match="qweight, but its config has no quantization_config"):
        LLM(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelLoadError, match="truncated or damaged"):
        LLM(tmp_path)
