# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""What both forms of the gated delta rule make of a layer's projections."""

import triton
import triton.language as tl

_LENGTH_EPS = tl.constexpr(1e-6)


@triton.jit
def inverse_length(x):
    """Along the last axis."""
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _LENGTH_EPS)


@triton.jit
def load_gates(gates, row, head, rate, bias, HEADS: tl.constexpr):
    """How strongly a row writes to the state, and the logarithm of the state's decay before it."""
    beta = tl.sigmoid(tl.load(gates + row * 2 * HEADS + head).to(tl.float32))
    step = tl.load(gates + (row * 2 + 1) * HEADS + head).to(tl.float32) + bias
    softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
    return beta, -rate * softplus
