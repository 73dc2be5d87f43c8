"""Tiny quantised checkpoints, written and read back by each scheme's own tool.

`save_quantized(folder, "awq")` saves one, and returns a plain float32 transformers model with the
weights that the tool's reader gives. `SCHEMES` has the names.
"""

import copy
import functools
import importlib.util
import sys
import types
from functools import partial
from unittest import mock

import torch
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from tests.families import random_family, rewrite
from tests.tiny import byte_tokenizer

# The tools want widths that 32 divides. 160 has a last, shorter block of 128.
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_MIXTURE = {"moe_intermediate_size": 64, "num_experts": 3}
_HYBRID = {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
FAMILY_SIZES = {
    "qwen3": {"head_dim": 32},
    "qwen3_moe": _MIXTURE,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": {**_HYBRID, **_MIXTURE, "shared_expert_intermediate_size": 32},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "gpt2": {"n_inner": 160},
}


def _round_to_nearest(weight, bits, group, symmetric):
    """Scales and zero points for each group, and the weights' codes."""
    groups, top = weight.unflatten(1, (-1, group)), 2**bits - 1
    low, high = groups.amin(2), groups.amax(2)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(scales, (top + 1) // 2) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(1, top)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    return scales, zeros, codes.flatten(1)


def _linear_of(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    return linear


def gptq(weight, bits=4, group=32, symmetric=True, version=1, act_order=False):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    def packed(values, scales, zeros):
        tool = qlinear_torch_zp if version == 1 else qlinear_torch
        layer = tool.QuantLinear(bits, group, inputs, len(values), False, g_idx=True)
        layer.device = "cpu"
        layer.pack(_linear_of(values), scales, zeros, device="cpu")
        return layer

    inputs, pieces, read = weight.shape[1], [], []
    # As in GPTQ itself, projections of one input may or may not share their order.
    order = weight.square().sum(0).argsort() if act_order else torch.arange(inputs)
    size = inputs if group == -1 else group
    # With a `g_idx`, the tool reads no more outputs than there are inputs.
    for piece in weight[:, order].split(inputs):
        scales, zeros, codes = _round_to_nearest(piece, bits, size, symmetric)
        layer = packed(piece, scales, zeros)
        # Its writer knows no act-order, so it packs the codes apart from their scales.
        layer.qweight = packed(codes[:, order.argsort()], scales / scales, zeros * 0).qweight
        layer.g_idx = layer.g_idx[order.argsort()]
        pieces.append(dict(layer.state_dict()))
        layer.scales = layer.scales.float()  # Or it would round each weight to 16 bits.
        read.append(layer(torch.eye(inputs)).T)
    tensors = {
        name: value if name == "g_idx" else torch.cat([one[name] for one in pieces], dim=1)
        for name, value in pieces[0].items()
    }
    config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group,
        "sym": symmetric,
        "desc_act": act_order,
        "checkpoint_format": "gptq" if version == 1 else "gptq_v2",
    }
    return tensors, torch.cat(read), config


@functools.cache
def _autoawq():
    """Its layer, without the package's own imports, which need an older transformers."""
    package = types.ModuleType("awq")
    package.__path__ = importlib.util.find_spec("awq").submodule_search_locations
    path = f"{package.__path__[0]}/modules/linear/gemm.py"
    spec = importlib.util.spec_from_file_location("awq_gemm", path)
    module = importlib.util.module_from_spec(spec)
    stand_ins = {"awq": package, "awq.utils.utils": mock.Mock(get_best_device=lambda: "cpu")}
    sys.modules.update(stand_ins, **{"awq.modules.triton.gemm": None})
    try:
        spec.loader.exec_module(module)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "awq"]:
            del sys.modules[name]
    return module


def awq(weight, group=32):
    tool = _autoawq()
    scales, zeros, codes = _round_to_nearest(weight, 4, group, symmetric=False)
    rounded = (codes - zeros.repeat_interleave(group, 1)) * scales.repeat_interleave(group, 1)
    layer = tool.WQLinear_GEMM.from_linear(
        _linear_of(rounded), 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    read = tool.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    return dict(layer.state_dict()), read.T, config


def fp8(weight, block=None, per_output=False):
    """No tool writes these on a CPU. transformers reads them, padded to whole blocks."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    outputs, inputs = weight.shape
    rows, columns = block or (1 if per_output else outputs, inputs)
    padded = torch.nn.functional.pad(weight, (0, -inputs % columns, 0, -outputs % rows))
    tiles = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = tiles.abs().amax(dim=(1, 3)) / 448
    codes = (tiles / scales[:, None, :, None]).view_as(padded).to(torch.float8_e4m3fn)
    read = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)[:outputs, :inputs]
    tensors = {"weight": codes[:outputs, :inputs]}
    if block:
        tensors["weight_scale_inv"] = scales
    else:
        tensors |= {
            "weight_scale": scales if per_output else scales[0, 0],
            "input_scale": torch.ones(()),
        }
    return tensors, read, {"quant_method": "fp8", "weight_block_size": block}


def bitsandbytes(weight, kind="nf4", double=True, storage=torch.uint8):
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(
        weight.contiguous(), quant_type=kind, compress_statistics=double, quant_storage=storage
    )
    tensors = {f"weight.{name}": value for name, value in state.as_dict(packed=True).items()}
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
    return {"weight": codes, **tensors}, read_bitsandbytes(codes, state), config


def read_bitsandbytes(codes, state):
    """As one long row: its AVX-512 reader takes the wrong scale for a block that spans two."""
    from bitsandbytes.functional import dequantize_4bit

    flat = copy.copy(state)
    flat.shape = torch.Size([1, state.shape.numel()])
    return dequantize_4bit(codes, flat).view(state.shape)


def compressed(weight, preset, **changes):
    """One layer through compressed-tensors' own compressor for a preset, and back."""
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import (
        initialize_module_for_quantization,
        preset_name_to_scheme,
        utils,
    )

    scheme, layer = preset_name_to_scheme(preset, ["Linear"]), _linear_of(weight)
    scheme.weights = settings = scheme.weights.model_copy(update=changes)
    initialize_module_for_quantization(layer, scheme)
    grid = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    rows, columns = settings.block_structure or [
        size // n for size, n in zip(weight.shape, grid, strict=True)
    ]
    padded = torch.nn.functional.pad(
        weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows)
    )
    tiles = padded.view(grid[0], rows, grid[1], columns)
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = utils.generate_gparam(weight.min(), weight.max())
        layer.weight_global_scale.data.copy_(overall)
    scales, zeros = utils.calculate_qparams(
        tiles.amin((1, 3)), tiles.amax((1, 3)), settings, overall
    )
    for name, parameter in layer.named_parameters():
        value = {"weight_scale": scales, "weight_zero_point": zeros}.get(name)
        if value is not None:
            parameter.data = value.to(parameter.dtype).view_as(parameter)
        elif name.startswith("input_"):
            parameter.data = torch.ones_like(parameter)
    compress_module(layer)
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    group = scheme.model_dump(mode="json")
    config = {
        "quant_method": "compressed-tensors",
        "format": group["format"],
        "config_groups": {"all": group},
    }
    decompress_module(layer)
    read = layer.weight.data.float()
    if settings.type == "float" and settings.num_bits == 4:
        read = _unrounded_fp4(tensors, read)
    return tensors, read, config


def _unrounded_fp4(tensors, rounded):
    """The tool's reader works in bfloat16. These are its own steps in float32."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    values = unpack_fp4_from_uint8(tensors["weight_packed"], *rounded.shape, dtype=torch.float32)
    scales = tensors["weight_scale"].float()
    if "weight_global_scale" in tensors:
        scales = scales / tensors["weight_global_scale"]
    else:
        scales = (scales - 127).exp2()
    exact = (values.view(*scales.shape, -1) * scales[..., None]).flatten(1)
    torch.testing.assert_close(exact, rounded, rtol=2**-7, atol=0)
    return exact


SCHEMES = {
    "fp8-blocks": partial(fp8, block=[128, 128]),
    "fp8-channels": partial(fp8, per_output=True),
    "fp8-tensors": fp8,
    "awq": awq,
    "gptq": gptq,
    "gptq-asymmetric": partial(gptq, symmetric=False),
    "gptq-v2": partial(gptq, symmetric=False, version=2),
    "gptq-act-order": partial(gptq, symmetric=False, act_order=True),
    "gptq-8": partial(gptq, bits=8, group=-1),
    "gptq-8-v2-act-order": partial(gptq, bits=8, symmetric=False, version=2, act_order=True),
    "nf4": bitsandbytes,
    "nf4-single": partial(bitsandbytes, double=False, storage=torch.bfloat16),
    "bnb-fp4": partial(bitsandbytes, kind="fp4"),
    "w4a16": partial(compressed, preset="W4A16", group_size=32),
    "w4a16-asymmetric": partial(compressed, preset="W4A16_ASYM", group_size=32),
    "w8a16": partial(compressed, preset="W8A16", group_size=32),
    "w8a8": partial(compressed, preset="W8A8"),
    "w8a8-asymmetric": partial(compressed, preset="W8A8", symmetric=False),
    "ct-fp8": partial(compressed, preset="FP8"),
    "ct-fp8-dynamic": partial(compressed, preset="FP8_DYNAMIC"),
    "ct-fp8-blocks": partial(compressed, preset="FP8_BLOCK"),
    "nvfp4": partial(compressed, preset="NVFP4"),
    "ct-mxfp4": partial(compressed, preset="MXFP4A16"),
}
"""Each takes `[outputs, inputs]` weights, and gives a layer's tensors, the weights that its tool
reads from them, and a `quantization_config`."""


def quantize_tensors(tensors, scheme, transposed=()):
    """A checkpoint's tensors quantised, the same as its tool reads them, and the config.

    `scheme` is a name in `SCHEMES`, or a function from a module's name to a name, a maker or None.
    """
    choose = scheme if callable(scheme) else lambda module: scheme if is_usual(module) else None
    stored, read, config = {}, dict(tensors), None
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        maker = choose(module) if tensor.ndim == 2 and module != name else None
        if maker is None:
            stored[name] = tensor
            continue
        flip = torch.t if module in transposed else torch.clone
        parts, weights, own = SCHEMES.get(maker, maker)(flip(tensor).float())
        stored |= {f"{module}.{part}": value for part, value in parts.items()}
        read[name], config = flip(weights), config or own
    return stored, read, config


def is_usual(module):
    """Whether quantisers take this matrix by default."""
    exempt = ("lm_head", "embed_tokens", "wte", "wpe", "gate", "in_proj_a", "in_proj_b", "score")
    return not module.endswith(exempt)


def save_quantized(folder, scheme, model_type="llama", model=None, tokenizer=None, **config):
    """Save a random model, or `model`, quantised. `scheme` is as for `quantize_tensors`."""
    sizes = {**SIZES, **FAMILY_SIZES.get(model_type, {}), **config}
    model = model or random_family(model_type, **sizes)
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    transposed = {name for name, module in model.named_modules() if isinstance(module, Conv1D)}
    plain = load_file(folder / "model.safetensors")
    stored, read, stated = quantize_tensors(plain, scheme, transposed)
    own = copy.deepcopy(model.config)
    oracle = type(model).from_pretrained(
        None, config=own, state_dict=read, dtype=torch.float32, attn_implementation="eager"
    )
    rewrite(folder, stored, lambda old: {**old, "quantization_config": stated})
    return oracle.eval()
