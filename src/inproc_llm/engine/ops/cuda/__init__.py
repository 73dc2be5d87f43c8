"""The CUDA back end. Only `kernels` and the modules that use it import Triton."""
