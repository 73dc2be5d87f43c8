"""The CPU back end: batch-invariant C kernels, and a step replayed in one GIL-free call."""

from .ops import CpuOps
from .program import instruction_sets

__all__ = ["CpuOps", "instruction_sets"]
