"""A short, seeded run of the soak command. It forks, so it gets a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import save_tiny

pytestmark = pytest.mark.slow


def soak(*arguments):
    """The counts that it printed, once it has found no problem."""
    command = [sys.executable, "-m", "benchmarks.soak", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = (line.strip("| ").split(" | ") for line in done.stdout.splitlines() if "|" in line)
    return {name: int(count) for name, count in list(rows)[2:]}


@pytest.mark.parametrize("drafts", ["lookup", "draft model"])
@pytest.mark.parametrize("length", [["--draft-tokens", 3], []], ids=["fixed", "adaptive"])
def test_mixed_calls_and_faults_end_well(drafts, length, tiny_folder, tmp_path):
    arguments = ["--model", tiny_folder, "--rounds", 4, *length, "--faults", 0.02]
    if drafts == "draft model":
        save_tiny(tmp_path, num_hidden_layers=1)
        arguments += ["--draft", tmp_path, "--seed", 1]
    counts = soak(*arguments)
    assert counts["calls with a result"] > 200
    for happened in (
        *("compared with a solo run", "calls that were bad", "calls cancelled", "calls timed out"),
        *("failed allocation", "error in mid-step", "fork", "close during work"),
        *("preemptions", "cached_tokens", "accepted_tokens"),
    ):
        assert counts[happened] > 0, happened
