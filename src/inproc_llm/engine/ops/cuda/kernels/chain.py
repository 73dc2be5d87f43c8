# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Chained launches (programmatic dependent launch), which need compute capability 9.0.

A chained kernel may begin while earlier ones still run. Until its `gdc_wait` it may load only
weights and the step's layout, and may store nothing. Every program must reach the wait, also one
that returns early, because later kernels count on it. The wait may not stand in a pipelined loop.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


def can_chain() -> bool:
    return not triton.knobs.runtime.interpret and bool(cuda_capability_geq(9))


def chaining(wanted: bool = True) -> dict[str, bool]:
    """The kernel's `CHAINED` constant, and the option of its launch."""
    chained = wanted and can_chain()
    return {"CHAINED": chained, "launch_pdl": chained}


@triton.jit
def wait_for_inputs(CHAINED: tl.constexpr):
    """Wait until the kernels before have finished, and then let the next one begin."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
