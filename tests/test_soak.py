"""A short, seeded run of the soak command. It forks, so it gets a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.families import save_family
from tests.spec.heads import add_mtp, save_dflash, save_eagle3
from tests.tiny import save_tiny
from tests.tiny_vision import save_tiny_vision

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
    assert_all_has_happened(soak(*arguments))


@pytest.mark.parametrize(
    ("family", "head"),
    [("qwen3_5_text", None), ("qwen3_5_text", "mtp"), ("gpt_oss", "eagle3"), ("mistral", "dflash")],
)
def test_saved_states_windows_and_heads_end_well(family, head, tmp_path):
    save_family(tmp_path, family, **({"sliding_window": 24} if family == "mistral" else {}))
    arguments = ["--model", tmp_path, "--rounds", 4, "--draft-tokens", 3, "--faults", 0.02]
    if head == "mtp":
        add_mtp(tmp_path)
    elif head:
        save_head = save_eagle3 if head == "eagle3" else save_dflash
        arguments += ["--draft", save_head(tmp_path / "head", tmp_path)]
    assert_all_has_happened(soak(*arguments, "--compare", 0.5))


def test_adapters_on_int4_weights_end_well(tmp_path):
    save_tiny(tmp_path, hidden_size=192, intermediate_size=256)
    arguments = ["--model", tmp_path, "--quantize", "int4", "--rounds", 3, "--draft-tokens", 3]
    assert_all_has_happened(soak(*arguments, "--faults", 0.02, "--compare", 0.5))


def test_images_end_well(tmp_path):
    save_tiny_vision(tmp_path, "qwen3_vl")
    arguments = ["--model", tmp_path, "--rounds", 3, "--draft-tokens", 3, "--faults", 0.02]
    counts = soak(*arguments, "--compare", 0.5)
    assert_all_has_happened(counts)
    assert min(counts["compared with images"], counts["images_encoded"]) > 10


def assert_all_has_happened(counts):
    assert counts["calls with a result"] > 200
    for happened in (
        *("compared with a solo run", "calls that were bad", "calls cancelled", "calls timed out"),
        *("failed allocation", "error in mid-step", "fork", "close during work"),
        *("adapters loaded", "adapters replaced", "adapters unloaded"),
        *("compared with a solo run of an adapter", "calls for an unloaded adapter"),
        *("preemptions", "cached_tokens", "accepted_tokens"),
    ):
        assert counts[happened] > 0, happened
