"""The kernels of a step with images compile for real cards at real models' shapes, and fit them."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu.image_shapes import IMAGE_SHAPES, image_calls
from inproc_llm.engine.ops.cuda import kernels
from inproc_llm.engine.ops.cuda.self_test import trials
from tests.engine.ops.cuda import ptx, test_compile
from tests.engine.ops.cuda.test_compile import SHARED_BYTES, misfits

pytestmark = test_compile.pytestmark
compile_for = test_compile.compile_for


def own_calls(shape, rows):
    return image_calls(IMAGE_SHAPES[shape], rows, torch.bfloat16, torch.device("meta"))


@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize("shape", IMAGE_SHAPES)
def test_the_trials_reach_every_kernel_and_each_fits(compile_for, tmp_path, shape, capability):
    compiled = compile_for(capability)
    for name, arguments in own_calls(shape, 1):
        for trial in trials(name, arguments):
            getattr(kernels, name)(*trial)
    tried = set(compiled)
    for rows in (1, 2, 17, 64, 300, 512, 513, 4096):
        for name, arguments in own_calls(shape, rows):
            getattr(kernels, name)(*arguments)
    assert set(compiled) == tried
    assert misfits(compiled, capability, tmp_path) == []
    for kernel in compiled.values():
        if kernel.metadata.launch_pdl:
            may_read = test_compile.READ_BEFORE_THE_WAIT.get(kernel.name, set())
            assert ptx.early_effects(kernel) == (may_read, []), kernel.name


def test_attention_without_images_has_no_parameter_for_them(compile_for):
    compiled = compile_for(90)
    for name, arguments in test_compile.all_calls("Qwen3-4B", 1):
        if name == "attention":
            kernels.attention(*arguments)
    [kernel] = [kernel for kernel in compiled.values() if kernel.name == "_attention_kernel"]
    assert kernel.src.signature["ahead"] == "constexpr"
