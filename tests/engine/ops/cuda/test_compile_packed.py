"""What quantised products, experts and recurrent layers launch on real cards. No card is needed."""

import dataclasses

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu.shapes import SHAPES, calls
from inproc_llm.engine.ops import quantization
from inproc_llm.engine.ops.cuda import kernels
from inproc_llm.engine.ops.cuda.self_test import trials
from inproc_llm.engine.ops.formats import INT8, MXFP4
from inproc_llm.engine.ops.types import ForwardBatch, LinearWeight
from tests.engine.ops.cuda import test_compile
from tests.engine.ops.cuda.test_compile import misfits

pytestmark = test_compile.pytestmark
compile_for = test_compile.compile_for

META, BF16 = torch.device("meta"), torch.bfloat16
OPERATIONS = ("linear", "fused_moe", "causal_conv", "delta_rule", "count_drafts", "log_drafts")
TILING = ("LOOP", "BLOCK_ROWS", "BLOCK_OUTPUTS", "BLOCK_INPUTS", "STAGES", "num_warps")


def own_calls(shape, rows, dtype=BF16):
    return [
        (name, arguments)
        for name, arguments in calls(SHAPES[shape], rows, dtype, META)
        if name in OPERATIONS and getattr(arguments[-1], "format", True)
    ]


def launch(named_calls):
    for name, arguments in named_calls:
        getattr(kernels, name)(*arguments)


def tilings(compiled, name):
    return [
        (*(given[constant] for constant in TILING), *grid[1:])
        for kernel, grid, given in compiled.launches
        if kernel.name == name
    ]


def quantized(outputs, inputs, format, bias=None):
    rows = quantization.QuantizedRows.empty(format, outputs, inputs, META)
    arrivals = torch.empty(1024, dtype=torch.int32, device=META)
    return LinearWeight(rows.codes, bias, outputs, inputs, format, rows.scales, arrivals)


def test_int8_products_have_the_tilings_that_were_measured(compile_for):
    compiled = compile_for(90)
    for rows in (1, 32, 256):
        launch(own_calls("Qwen3-4B", rows))
    assert tilings(compiled, "_linear_kernel") == [
        ("grouped", rows, 64, 256, 3, 4, splits) for rows in (8, 32) for splits in (1, 7)
    ]


@pytest.mark.parametrize(
    ("shape", "rows", "tiling"),
    [
        ("Qwen3-30B-A3B", 1, ("dense", 16, 64, 128, 3, 4)),
        ("Qwen3-30B-A3B", 256, ("dense", 16, 64, 128, 3, 4)),
        ("Qwen3-30B-A3B", 4096, ("dense", 128, 128, 64, 3, 4)),
        ("gpt-oss-20b", 1, ("scaled", 16, 32, 256, 4, 2)),
        ("gpt-oss-20b", 16, ("scaled", 16, 32, 256, 4, 2)),
        ("gpt-oss-20b", 256, ("unpacked", 64, 64, 64, 3, 4)),
        ("gpt-oss-20b", 4096, ("unpacked", 64, 64, 64, 3, 4)),
    ],
)
def test_experts_have_the_tilings_that_were_measured(compile_for, shape, rows, tiling):
    compiled = compile_for(90)
    launch(own_calls(shape, rows)[:1])
    assert tilings(compiled, "_experts_kernel") == [tiling, tiling]
    assert all(kernel.metadata.launch_pdl for kernel in compiled.values())


def misaligned(argument):
    """As in a step, where the layout's tensors are rows of one schedule."""
    if not isinstance(argument, ForwardBatch):
        return argument
    fields = (x for x in vars(argument).values() if x is not None)
    return ForwardBatch(*(x.new_empty(x.numel() + 1)[1:].view(x.shape) for x in fields))


def paths(compiled):
    return {(k.hash, "share" in given and grid[1] > 1) for k, grid, given in compiled.launches}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_trials_reach_every_kernel_that_a_step_does(compile_for, shape):
    compiled = compile_for(90)
    for name, arguments in own_calls(shape, 1):
        launch((name, trial) for trial in trials(name, arguments))
    tried = paths(compiled)
    compiled.launches.clear()
    for rows in (1, 2, 8, 9, 16, 32, 33, 64, 65, 128, 129, 255, 256, 257, 4096):
        launch((name, map(misaligned, arguments)) for name, arguments in own_calls(shape, rows))
    assert paths(compiled) == tried


def test_the_head_is_never_unpacked_whole(compile_for):
    compiled = compile_for(90)
    kernels.linear(torch.empty(256, 2560, dtype=BF16, device=META), quantized(151_936, 2560, INT8))
    assert sum(given["count"] for _, _, given in compiled.launches) == 151_936
    assert all(given["out"].nbytes <= 2**27 for _, _, given in compiled.launches)


def test_the_delta_rule_is_not_chunked_where_triton_has_a_race(compile_for):
    compiled = compile_for(100)
    launch(own_calls("Qwen3.5-9B", 4096)[1:2])
    assert [kernel.name for kernel in compiled.values()] == ["_delta_kernel"]


def test_decodes_add_little_to_the_chunked_delta_rule(compile_for):
    compiled = compile_for(90)
    for rows in (64, 256):
        launch(own_calls("Qwen3.5-9B", rows)[1:2])
    grids = [(kernel.name, grid) for kernel, grid, _ in compiled.launches]
    assert grids == [
        ("_delta_kernel", (64, 32, 8)),
        ("_delta_kernel", (256, 32, 8)),
        ("_solve_kernel", (18 * 32,)),
        ("_carry_kernel", (4, 32, 2)),
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", ["Qwen3-30B-A3B", "gpt-oss-20b", "Qwen3.5-9B"])
def test_other_dtypes_fit_too(compile_for, tmp_path, shape, dtype):
    compiled = compile_for(80)
    for rows in (1, 4096):
        launch(own_calls(shape, rows, dtype))
    assert misfits(compiled, 80, tmp_path) == []


@pytest.mark.parametrize("capability", [90, 120])
def test_odd_products_with_biases_fit_too(compile_for, tmp_path, capability):
    compiled = compile_for(capability)
    bias = torch.empty(1000, dtype=BF16, device=META)
    for format in (INT8, MXFP4):
        matrix = quantized(1000, 2880, format, bias)
        if format == MXFP4:
            matrix = dataclasses.replace(matrix, arrivals=None)
        for rows in (1, 32, 64, 256):
            kernels.linear(bias.new_empty(rows, 2880), matrix)
    assert misfits(compiled, capability, tmp_path) == []
