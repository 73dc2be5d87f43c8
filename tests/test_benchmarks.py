"""The benchmarks still run, at sizes that measure nothing."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "benchmarks --model 135M --engines inproc transformers --workloads single batch",
            "| batch (tokens/s) |",
        ),
        (
            "benchmarks.speculation --model 135M --engines lookup --workloads open_chat",
            "Drafts changed no token.",
        ),
        ("benchmarks.overhead --baseline=", "default, with 100 requests queued (ms) |"),
        ("benchmarks.batches", "| a row, resumed (µs) |"),
        ("benchmarks.constraints --model 135M", "| 3 at once (tokens/s) |"),
        ("benchmarks.startup --baseline=", "| SmolLM2-135M: first token (s) |"),
    ],
)
def test_a_quick_run_prints_its_table(command, expected):
    arguments = [sys.executable, "-m", *command.split(), "--quick"]
    done = subprocess.run(arguments, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout
