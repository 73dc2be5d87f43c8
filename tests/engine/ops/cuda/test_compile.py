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

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.language.extra.cuda import gdc_wait  # noqa: E402

from benchmarks.gpu.shapes import SHAPES, calls  # noqa: E402
from inproc_llm.engine.ops.cuda import kernels  # noqa: E402
from inproc_llm.engine.ops.cuda.kernels.common import OPTIONS  # noqa: E402
from inproc_llm.engine.ops.cuda.self_test import trials  # noqa: E402
from tests.engine.ops.cuda import ptx  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*FP_FUSION")]

# For a block. The sm_80 code also serves consumer cards, which have less than the A100's 163 kB.
SHARED_BYTES = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
# Between them, these steps reach every tiling.
ROWS = (1, 32, 64, 256, 4096)
READ_BEFORE_THE_WAIT = {
    "_attention_kernel": {"query_start_loc", "seq_lens", "kv_indptr"},
    "_merge_kernel": {"query_start_loc"},
    "_skinny_kernel": {"weights"},
}


class Compiled(dict):
    """The kernels by their hashes, and every launch as (kernel, grid, arguments by name)."""

    def __init__(self):
        self.launches = []


@pytest.fixture
def compile_for(monkeypatch):
    """Makes launches compile for a card instead, and returns the kernels that they compiled."""

    def begin(capability):
        compiled = Compiled()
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
                named = dict(zip(function.arg_names, args, strict=False))
                compiled.launches.append((kernel, grid, named | options))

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


def all_calls(shape, rows, dtype=torch.bfloat16):
    return calls(SHAPES[shape], rows, dtype, torch.device("meta"))


def launch_all(shape, rows, dtype=torch.bfloat16):
    for name, arguments in all_calls(shape, rows, dtype):
        getattr(kernels, name)(*arguments)


def misfits(compiled, capability, folder):
    usage = [(k.name, k.metadata.shared, stack_bytes(k, folder)) for k in compiled.values()]
    assert usage
    return [entry for entry in usage if entry[1] > SHARED_BYTES[capability] or entry[2]]


@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize("shape", SHAPES)
def test_kernels_fit_with_no_spills(compile_for, tmp_path, shape, capability):
    compiled = compile_for(capability)
    for rows in ROWS:
        launch_all(shape, rows)
    assert misfits(compiled, capability, tmp_path) == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_fit_too(compile_for, tmp_path, dtype):
    compiled = compile_for(80)
    for rows in ROWS:
        launch_all("Qwen3-4B", rows, dtype)
    assert misfits(compiled, 80, tmp_path) == []


def test_a_new_batch_size_compiles_nothing(compile_for):
    compiled = compile_for(90)
    for rows in ROWS:
        launch_all("Qwen3-4B", rows)
    known = set(compiled)
    for rows in (2, 8, 16, 17, 48, 65, 257, 513, 1024):
        launch_all("Qwen3-4B", rows)
    assert set(compiled) == known


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_trials_of_a_first_row_reach_every_tiling(compile_for, shape, capability):
    """A kernel that first appeared in a step would be compiled there, and never checked."""
    compiled = compile_for(capability)
    for name, arguments in all_calls(shape, 1):
        for trial in trials(name, arguments):
            getattr(kernels, name)(*trial)
    tried = set(compiled)
    for rows in (*ROWS, 2, 17, 300, 1024):
        launch_all(shape, rows)
    assert [kernel.name for key, kernel in compiled.items() if key not in tried] == []


def test_attention_uses_tensor_cores_and_wide_asynchronous_loads(compile_for):
    compiled = compile_for(90)
    for rows in (1, 4096):
        launch_all("Qwen3-4B", rows)
    flat, tall = (k.asm["ptx"] for k in compiled.values() if k.name == "_attention_kernel")
    assert "mma.sync" in flat
    assert "wgmma" in tall
    assert all(re.search(r"cp\.async\.cg\.shared\.global .*0x10", ptx) for ptx in (flat, tall))


def launches_of(name, compiled, *constants):
    return [
        (*(given.get(constant) for constant in constants), grid[1])
        for kernel, grid, given in compiled.launches
        if kernel.name == name
    ]


def test_attention_has_the_tilings_that_were_measured(compile_for):
    compiled = compile_for(90)
    for rows in (1, 32, 256, 4096):
        launch_all("Qwen3-4B", rows)
    constants = ("BLOCK_ROWS", "BLOCK_KEYS", "STAGES", "num_warps", "TWO_LOOPS", "maxnreg")
    assert launches_of("_attention_kernel", compiled, *constants) == [
        (16, 64, 2, 4, False, None, 16),
        (16, 128, 2, 4, False, None, 1),
        (16, 128, 2, 4, False, None, 1),
        (64, 64, 5, 4, True, None, 1),
    ]


def test_the_products_for_few_rows_have_the_tilings_that_were_measured(compile_for):
    compiled = compile_for(90)
    launch_all("Qwen3-4B", 1)
    constants = ("BLOCK_OUTPUTS", "BLOCK_INPUTS", "num_stages", "num_warps", "release")
    assert launches_of("_skinny_kernel", compiled, *constants) == [
        (64, 128, 5, 4, 1, 1),  # QKV
        (64, 128, 8, 4, 0, 3),  # The output
        (64, 128, 3, 4, 1, 1),  # Gate and up
        (64, 256, 3, 4, 2, 3),  # Down
        (64, 128, 8, 4, 2, 1),  # The LM head
    ]
    prefetched = [
        round(2 * min(ahead, share) * outputs * splits / 2**20)
        for ahead, share, outputs, splits in launches_of(
            "_skinny_kernel", compiled, "ahead", "share", "outputs"
        )
    ]
    assert prefetched == [4, 21, 2, 4, 0]  # In MB, rounded down to whole lines for each output.


@pytest.mark.parametrize(("capability", "rows"), [(89, 1), (90, 65)])
def test_cublas_stays_on_older_cards_and_for_many_rows(compile_for, capability, rows):
    compiled = compile_for(capability)
    launch_all("Qwen3-4B", rows)
    assert not launches_of("_skinny_kernel", compiled)
    assert any(kernel.metadata.launch_pdl for kernel in compiled.values()) == (capability == 90)


@pytest.mark.parametrize("capability", [90, 120])
@pytest.mark.parametrize("shape", SHAPES)
def test_before_its_wait_a_chained_kernel_only_reads_constants(compile_for, shape, capability):
    compiled = compile_for(capability)
    for rows in ROWS:
        launch_all(shape, rows)
    chained = [kernel for kernel in compiled.values() if kernel.metadata.launch_pdl]
    assert chained
    for kernel in chained:
        may_read = READ_BEFORE_THE_WAIT.get(kernel.name, set())
        assert ptx.early_effects(kernel) == (may_read, []), kernel.name


def test_the_reader_of_ptx_notices_each_broken_rule(compile_for):
    @triton.jit(do_not_specialize=["count"])
    def careless(first, second, out, count):
        tl.store(out, tl.load(first))
        if tl.program_id(0) >= count:
            return
        gdc_wait()
        tl.store(out + 1, tl.load(second))

    compiled = compile_for(90)
    careless[(1,)](
        *(torch.empty(4, device="meta") for _ in range(3)), 1, launch_pdl=True, **OPTIONS
    )
    [kernel] = compiled.values()
    assert ptx.early_effects(kernel) == ({"first"}, ["st.global.b32", "ret"])
