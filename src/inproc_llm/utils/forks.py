"""Lets torch's threaded operations run in a forked child."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Linux sets this flag of a process from its fork until it runs another program.
_PF_FORKNOEXEC = 0x40


def run_fork_safely(work: Callable[[], T]) -> T:
    """Run `work` here or, in a child process, on a new thread.

    OpenMP keeps a pool for each thread that uses it. The thread that forked still has its pool in
    the child, but not the pool's threads, and would wait for them for ever.
    """
    if not _may_be_forked():
        return work()
    with ThreadPoolExecutor(1, "inproc-llm-load") as thread:
        return thread.submit(work).result()


def _may_be_forked() -> bool:
    flags = 0
    with contextlib.suppress(OSError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & _PF_FORKNOEXEC) or multiprocessing.parent_process() is not None
