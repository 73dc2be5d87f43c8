"""Processes and machines as clusters have them: forked, under a ulimit, with an old compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from inproc_llm.engine.ops.cpu.program import instruction_sets
from tests.tiny import save_tiny

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
ROOT = Path(__file__).parents[1]

FORKED = """
import asyncio, os, signal, sys, torch
torch.set_num_threads(2)
torch.ones(10**6).exp().sum()  # This starts OpenMP's threads, which a child does not get.
if os.fork() == 0:
    signal.alarm(120)
    from inproc_llm import LLM
    llm = LLM(sys.argv[1], device="cpu")
    print(llm.sync.chat("Hi", max_tokens=4).token_ids, flush=True)
    print(len(asyncio.run(llm.embed([[1] * 500] + [[2]] * 500, pooling="mean"))), flush=True)
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
LIMITED = """
import resource, sys
import psutil, torch, transformers
from inproc_llm import LLM
used = getattr(psutil.Process().memory_info(), sys.argv[3])
resource.setrlimit(getattr(resource, sys.argv[2]), (used + 2 * 10**9,) * 2)
llm = LLM(sys.argv[1], device="cpu")
print(llm.sync.chat("Hi", max_tokens=4).token_ids)
"""


def run(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture
def answer(make_llm):
    return str(make_llm(device="cpu").sync.chat("Hi", max_tokens=4).token_ids)


def test_a_forked_child_loads_a_model_after_its_parent_used_torchs_threads(tmp_path, make_llm):
    save_tiny(tmp_path, intermediate_size=2000)
    expected = make_llm(tmp_path, device="cpu").sync.chat("Hi", max_tokens=4).token_ids
    assert run(FORKED, tmp_path) == [str(expected), "501"]


@pytest.mark.parametrize("limit", [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_the_cache_is_sized_for_a_ulimit(tiny_folder, answer, limit):
    assert run(LIMITED, tiny_folder, *limit) == [answer]


@pytest.mark.skipif(not shutil.which("gcc-9"), reason="gcc-9 is not on the PATH")
def test_gcc_9_builds_the_kernels_that_it_can(tmp_path):
    build = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    subprocess.run(build, cwd=ROOT, env={**os.environ, "CC": "gcc-9"}, check=True)
    [library] = tmp_path.rglob("_native*.so")
    script = """
import sys; sys.path.insert(0, sys.argv[1])
import _native
print([bool(_native.kernels(name)) for name in ("avx512", "avx2", "portable")])
"""
    assert run(script, library.parent) == [str([False, "avx2" in instruction_sets(), True])]
