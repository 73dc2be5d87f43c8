"""The benchmarks still run, at sizes that measure nothing."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import save_tiny

pytestmark = pytest.mark.slow


def printed(*arguments):
    command, root = [sys.executable, *arguments], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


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
        ("benchmarks.images", "| 1 question (s) |"),
        ("benchmarks.rollouts", "| rollouts (tokens/s) |"),
    ],
)
def test_a_quick_run_prints_its_table(command, expected):
    assert expected in printed("-m", *command.split(), "--quick")


def test_a_quick_run_measures_a_head_from_the_training_script(tmp_path):
    model, prompts, head = tmp_path / "model", tmp_path / "prompts.jsonl", tmp_path / "head"
    save_tiny(model, num_hidden_layers=4)
    prompts.write_text("".join(json.dumps({"question": f"{i} + 1?"}) + "\n" for i in range(5)))
    small = ["--field=question", "--max-tokens=8", "--epochs=1"]
    assert "Epoch 1" in printed("examples/train_drafter.py", model, prompts, head, *small)
    table = printed("-m", "benchmarks.drafter", head, prompts, "--model", model, "--quick")
    assert "| batch, speed over off | 1.00x |" in table
    assert "Drafts changed no token." in table
