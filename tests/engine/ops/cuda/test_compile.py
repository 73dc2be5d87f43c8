"""Every kernel compiles for real cards at real models' shapes, and fits them. No card is needed.

Calls go through Triton's own launch path, on meta tensors, so each kernel is specialised exactly as
it would be on a GPU.
"""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from benchmarks.gpu.shapes import SHAPES, calls  # noqa: E402
from inproc_llm.engine.ops.cuda import kernels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*FP_FUSION")]

# For a block. The sm_80 code also serves consumer cards, which have less than the A100's 163 kB.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


@pytest.fixture
def compile_for(monkeypatch):
    """Makes launches compile for a card instead, and returns the kernels that they compiled."""

    def begin(capability):
        compiled = {}
        card = SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )

        def only_compile(function, grid):
            assert 0 < grid[0] < 2**31
            assert all(0 < size < 2**16 for size in grid[1:])

            def launch(*args, **options):
                kernel = function.run(*args, grid=grid, warmup=True, **options)
                compiled[kernel.hash] = kernel

            return launch

        monkeypatch.setattr(triton.runtime.driver, "_active", card)
        monkeypatch.setattr(triton.JITFunction, "__getitem__", only_compile)
        return compiled

    return begin


def stack_bytes(kernel, folder):
    """Registers that are spilled go to the stack."""
    path = folder / "kernel.cubin"
    path.write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def launch_all(shape, rows, dtype=torch.bfloat16):
    for name, arguments in calls(SHAPES[shape], rows, dtype, torch.device("meta")):
        getattr(kernels, name)(*arguments)


def misfits(compiled, capability, folder):
    usage = [(k.name, k.metadata.shared, stack_bytes(k, folder)) for k in compiled.values()]
    assert usage
    return [entry for entry in usage if entry[1] > SHARED_BYTES[capability] or entry[2]]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("shape", SHAPES)
def test_kernels_fit_with_no_spills(compile_for, tmp_path, shape, capability):
    compiled = compile_for(capability)
    for rows in (1, 4096):
        launch_all(shape, rows)
    assert misfits(compiled, capability, tmp_path) == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_fit_too(compile_for, tmp_path, dtype):
    compiled = compile_for(80)
    for rows in (1, 4096):
        launch_all("Qwen3-4B", rows, dtype)
    assert misfits(compiled, 80, tmp_path) == []


def test_a_new_batch_size_compiles_nothing(compile_for):
    compiled = compile_for(90)
    for rows in (1, 4096):
        launch_all("Qwen3-4B", rows)
    known = set(compiled)
    for rows in (2, 16, 17, 256, 513, 1024):
        launch_all("Qwen3-4B", rows)
    assert set(compiled) == known


def test_attention_uses_tensor_cores_and_wide_asynchronous_loads(compile_for):
    compiled = compile_for(90)
    for rows in (1, 4096):
        launch_all("Qwen3-4B", rows)
    flat, tall = (k.asm["ptx"] for k in compiled.values() if k.name == "_attention_kernel")
    assert "mma.sync" in flat
    assert "wgmma" in tall
    assert all(re.search(r"cp\.async\.cg\.shared\.global .*0x10", ptx) for ptx in (flat, tall))
