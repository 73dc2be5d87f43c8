"""What the tests that run in Triton's interpreter share."""

import pytest
import torch

from inproc_llm.engine.ops.cuda import kernels
from inproc_llm.engine.ops.cuda.self_test import PlainOps, disagreement

CPU = torch.device("cpu")
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The interpreter rounds to bfloat16 by truncating.
TOLERANCES = {F32: 1e-5, F16: 3e-3, BF16: 3e-2}
every_dtype = pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)


def normal(*shape, dtype=F32):
    return torch.randn(shape).to(dtype)


def assert_agrees(name, *arguments):
    dtype = arguments[0].dtype
    reference = getattr(PlainOps(CPU, dtype), name)
    assert disagreement(getattr(kernels, name), reference, arguments, TOLERANCES[dtype]) is None
