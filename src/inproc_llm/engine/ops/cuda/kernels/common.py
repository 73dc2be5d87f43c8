# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""What the kernels share. They compute in float32, and narrow only to store or multiply tiles."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ....limits import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)
INFINITY = tl.constexpr(float("inf"))
OPTIONS = {"enable_fp_fusion": True}
"""For every launch. Left unsaid, it makes Triton 3.9 warn, and later versions turn it off."""
MOST_REGISTERS = 255
"""For `maxnreg`. Untold, the assembler may spill a few to fit more programs on a multiprocessor."""
MULTIPROCESSORS = 132
"""Of the H100, on which the tilings were measured. The best number of programs varies little."""
# The interpreter's products of bfloat16 tiles are silently wrong.
_WIDEN_PRODUCTS = tl.constexpr(triton.knobs.runtime.interpret)


def is_data_centre_card() -> bool:
    """Hopper or the large Blackwell. They multiply tiles from shared memory, and have 227 kB of it.

    The consumer cards of compute capability 12 have neither, like those before 9.
    """
    return bool(cuda_capability_geq(9) and not cuda_capability_geq(12))


@triton.jit
def load_wide(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def dot(a, b, total):
    if _WIDEN_PRODUCTS:
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    return tl.dot(a, b, total)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)
