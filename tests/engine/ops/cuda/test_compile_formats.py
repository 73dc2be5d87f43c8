"""What each format of weights, and adapters, launch on real cards. No card is needed."""

import dataclasses

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu.format_shapes import (
    FORMATS,
    PRODUCT_ROWS,
    REAL_SIZES,
    adapter_calls,
    expert_calls,
    format_calls,
    order_calls,
    random_matrix,
)
from inproc_llm.engine.ops.cuda.self_test import trials
from tests.engine.ops.cuda import ptx, test_compile
from tests.engine.ops.cuda.test_compile import SHARED_BYTES, misfits
from tests.engine.ops.cuda.test_compile_packed import BF16, META, launch, paths

pytestmark = test_compile.pytestmark
compile_for = test_compile.compile_for

# A kernel takes a second to compile, so each format meets one card, and each card several formats.
CARDS = {
    "AWQ": 89,
    "FP8": 80,
    "NF4": 89,
    "NVFP4": 120,
    "Q4_0": 90,
    "Q5_1": 120,
    "Q8_0": 80,
    "Q4_K": 90,
    "Q6_K": 80,
}


def product(name, rows, inputs=2560, dtype=BF16):
    x = torch.empty(rows, inputs, dtype=dtype, device=META)
    return "linear", (x, random_matrix(FORMATS[name], 19_456, inputs, META))


@pytest.mark.parametrize("name", FORMATS)
def test_products_fit_with_no_spills(compile_for, tmp_path, name):
    compiled = compile_for(CARDS[name])
    for rows in PRODUCT_ROWS:
        launch(format_calls(FORMATS[name], REAL_SIZES, rows, BF16, META))
    assert misfits(compiled, CARDS[name], tmp_path) == []


@pytest.mark.parametrize(("name", "capability"), [("AWQ", 120), ("FP8", 89), ("Q4_K", 90)])
def test_experts_fit_with_no_spills(compile_for, tmp_path, name, capability):
    compiled = compile_for(capability)
    for rows in (1, 2048):
        launch(expert_calls(FORMATS[name], REAL_SIZES, rows, BF16, META))
    assert misfits(compiled, capability, tmp_path) == []


@pytest.mark.parametrize(
    ("name", "inputs", "dtype"),
    [("Q5_1", 576, torch.float16), ("AWQ", 275, BF16), ("Q4_K", 2560, torch.float32)],
)
def test_other_widths_and_dtypes_fit_too(compile_for, tmp_path, name, inputs, dtype):
    compiled = compile_for(80)
    launch([product(name, 1, inputs, dtype)])
    assert misfits(compiled, 80, tmp_path) == []


@pytest.mark.parametrize("name", FORMATS)
def test_few_rows_fetch_ahead_and_decode_in_registers(compile_for, name):
    compiled = compile_for(CARDS[name])
    launch([product(name, 1)])
    [kernel] = compiled.values()
    loop = ptx.main_loop(kernel)
    assert "cp.async.cg.shared.global" in loop  # Of 16 bytes.
    assert [opcode for opcode in loop if opcode.startswith(("ld.global", "st.", "stmatrix"))] == []
    assert ptx.early_effects(kernel) == (set(), []) or not kernel.metadata.launch_pdl


def test_the_trials_of_a_first_row_reach_every_product(compile_for):
    compiled = compile_for(CARDS["Q4_K"])
    launch(("linear", trial) for trial in trials(*product("Q4_K", 1)))
    tried = paths(compiled)
    compiled.launches.clear()
    launch(product("Q4_K", rows) for rows in (1, 8, 9, 32, 33, 128, 255, 256, 4096))
    assert paths(compiled) == tried


@pytest.mark.parametrize(
    ("capability", "rank", "dtype"),
    [*((card, 16, BF16) for card in SHARED_BYTES), (89, 256, BF16), (80, 64, torch.float32)],
)
def test_adapters_fit_and_read_only_the_layout_before_they_wait(
    compile_for, tmp_path, capability, rank, dtype
):
    compiled = compile_for(capability)
    launch(adapter_calls(rank, REAL_SIZES, 1, dtype, META))
    launch(order_calls(REAL_SIZES, 1, dtype, META))
    assert misfits(compiled, capability, tmp_path) == []
    for kernel in compiled.values() if capability >= 90 else ():
        may_read = {"starts", "members", "table"} if "gather" not in kernel.name else {"columns"}
        loaded, forbidden = ptx.early_effects(kernel)
        assert loaded <= may_read
        assert not forbidden


def test_one_trial_compiles_the_adapters_for_every_step_and_layer(compile_for):
    compiled = compile_for(90)
    for name, arguments in adapter_calls(16, REAL_SIZES, 1, BF16, META):
        launch((name, trial) for trial in trials(name, arguments))
    tried = set(compiled)
    for rows in (1, 16, 256, 257, 4096):
        for name, (y, x, slots, _, widths) in adapter_calls(16, REAL_SIZES, rows, BF16, META):
            # As in a step, where these are parts of one upload, and a model has many layers.
            layout = {"starts": slots.rows.new_empty(10)[1:], "rows": slots.rows[1:]}
            real = dataclasses.replace(slots, table=slots.table.new_empty(8, 256, 5), **layout)
            launch([(name, (y, x, real, 16, widths))])
    assert set(compiled) == tried
    assert all("atom." not in kernel.asm["ptx"] for kernel in compiled.values())
