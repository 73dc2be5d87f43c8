"""Lets torch's threaded operations run in a forked child."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")

# Linux sets this flag of a process from its fork until it runs another program.
_PF_FORKNOEXEC = 0x40


def run_fork_safely(work: Callable[[], T]) -> T:
    """Run `work` here or, in a forked child, on a new thread.

    OpenMP keeps a pool for each thread that uses it. The thread that forked still has its pool in
    the child, but not the pool's threads, and would wait for them for ever.
    """
    if not _is_forked():
        return work()
    # The current GPU belongs to a thread too. A negative number leaves it alone.
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    with ThreadPoolExecutor(1, "inproc-llm-load") as thread:
        return thread.submit(_run_on, gpu, work).result()


def _run_on(gpu: int, work: Callable[[], T]) -> T:
    with torch.cuda.device(gpu):
        return work()


def _is_forked() -> bool:
    flags = 0
    with contextlib.suppress(OSError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    # Sandboxes and other systems do not report the flag.
    is_worker = multiprocessing.parent_process() is not None
    method = multiprocessing.get_start_method(allow_none=True)
    return bool(flags & _PF_FORKNOEXEC) or (is_worker and method == "fork")
