"""The CUDA back end. Only `kernels` and `ops` import Triton."""
