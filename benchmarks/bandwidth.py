"""The best rate at which all cores together can read memory: the ceiling of single decoding."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .report import cores


def read_bandwidth(size: int = 1 << 30, passes: int = 3) -> float:
    """Bytes a second in the fastest pass over `size` bytes, of several patterns of reading."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "bandwidth.so"), Path(__file__).with_suffix(".c")
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        read_all = ctypes.CDLL(str(library)).read_all
    read_all.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]

    block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        block.madvise(mmap.MADV_HUGEPAGE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    ctypes.memset(address, 1, size)  # Untouched pages are all one page of zeros, in the cache.

    threads = cores()
    share = size // threads // mmap.PAGESIZE * mmap.PAGESIZE
    fastest = float("inf")
    with ThreadPoolExecutor(threads) as pool:
        for _, streams, ahead in itertools.product(range(passes), (1, 2, 4, 8), (0, 8, 16, 64)):
            started = time.perf_counter()
            parts = [
                pool.submit(read_all, address + thread * share, share, streams, ahead)
                for thread in range(threads)
            ]
            for part in parts:
                part.result()
            fastest = min(fastest, time.perf_counter() - started)
    return share * threads / fastest


if __name__ == "__main__":
    print(f"{read_bandwidth() / 1e9:.1f} GB/s")
