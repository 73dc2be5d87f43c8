"""Runs the tests that need Triton's interpreter, which is chosen before Triton is imported."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["kernels", "packed", "formats", "cache", "drafts", "images", "models"]
)
def test_in_the_interpreter(name, pytestconfig):
    path = Path(__file__).with_name(f"interpreted_{name}.py")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", path],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
