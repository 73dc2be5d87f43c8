"""`benchmarks/gpu_check.py`, as far as it runs without a GPU."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from benchmarks.gpu import processes, rows
from benchmarks.gpu.part import run_checks
from benchmarks.gpu.plan import (
    CONTINUOUS,
    DRY_RUN,
    FULL,
    OURS,
    PART_NAMES,
    CheckResult,
    Part,
    phases,
)
from benchmarks.gpu.summary import summarize
from benchmarks.workloads import DECODE_ROW

NOT_NEEDED = ("openai_harmony", "llguidance", "asyncio_throttle", "pydantic", "grpc")


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_dry_run_from_a_bare_source_tree(pytestconfig, tmp_path):
    built = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
    for name in ("src", "benchmarks", "tests"):
        shutil.copytree(pytestconfig.rootpath / name, tmp_path / name, ignore=built)
    hide = f"import sys; sys.modules.update(dict.fromkeys({NOT_NEEDED}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    run = subprocess.run(
        [sys.executable, tmp_path / "benchmarks/gpu_check.py", "--dry-run"],
        cwd=tmp_path.parent,
        env={**os.environ, "PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    cells = {
        name.strip(): [cell.strip() for cell in others]
        for line in run.stdout.splitlines()
        if line.startswith("|")
        for name, *others in [line.split("|")[1:-1]]
    }
    for phase in phases(DRY_RUN, PART_NAMES):
        assert all(int(cells[str(part)][0]) > 0 for part in phase)
    for row in (rows.START_ROW, DECODE_ROW, "prefill (tokens/s)"):
        assert all(float(cell.replace(",", "")) > 0 for cell in cells[row])
    for count in rows.BATCH_SIZES:
        assert float(cells[rows.option_row("a penalty", count)][0].replace(",", "")) > 0


def test_a_failed_check_hides_no_other_and_a_warning_fails_its_own(tmp_path):
    warnings, results = [], tmp_path / "results"
    checks = [
        ("raises", lambda: 1 / 0),
        ("warns", lambda: warnings.append("fell back")),
        ("measures", lambda: {"speed": 2.0}),
    ]
    run_checks(iter(checks), warnings, results)
    raises, warns, measures = map(json.loads, results.read_text().splitlines())
    assert "ZeroDivisionError" in raises[1]
    assert warns == ["warns", "fell back", {}]
    assert measures == ["measures", None, {"speed": 2.0}]


def test_a_part_that_crashes_or_hangs_hides_no_other(tmp_path, monkeypatch):
    def call(command, timeout, **_):
        name, results = command[3], command[7]
        results.write_text(json.dumps(["first", None, {}]) + "\n")
        if name == "hangs":
            raise subprocess.TimeoutExpired(command, timeout)
        return -11 if name == "crashes" else 0

    monkeypatch.setattr(subprocess, "call", call)
    plan = [[Part(name, 20)] for name in ("machine", "crashes", "hangs", "works")]
    outcomes = processes.run_phases(plan, FULL, tmp_path, 1000)
    assert [(outcome.part.name, outcome.error) for outcome in outcomes] == [
        ("machine", None),
        ("crashes", None),
        ("crashes", "It ended with status -11."),
        ("hangs", None),
        ("hangs", "It was stopped after 20 s."),
        ("works", None),
    ]
    [late] = processes.run_part(plan[-1][0], FULL, tmp_path, time.monotonic())
    assert "no time left" in late.error


def test_the_summary_computes_shares_and_judges_targets():
    ours = {
        DECODE_ROW: 250,
        "single (tokens/s)": 240,
        rows.READ_ROW: 8,
        rows.BATCH_ROW: 9000,
        rows.START_ROW: 12,
    }
    report = summarize(
        [
            CheckResult(Part("machine", 1), "A card", None, {rows.BANDWIDTH_ROW: 2500}),
            CheckResult(Part(OURS, 1, "Qwen3-4B"), "all", None, ours),
            CheckResult(Part(CONTINUOUS, 1, "Qwen3-4B"), "batch", None, {rows.CUT_BATCH_ROW: 3000}),
            CheckResult(Part("parity", 1, "Qwen3-4B"), "generate", "It broke.", {}),
        ]
    )
    assert "at one request (%) | 80 |" in report
    assert "| single (tokens/s) | at least 260 | 240 | MISSED |" in report
    assert "continuous batching | at least 2 | 3 | met |" in report
    assert f"| {rows.START_ROW} | at most 15 | 12 | met |" in report
    assert f"| {rows.COLD_START_ROW} | at most 15 |  | not measured |" in report
    assert "FAILED parity Qwen3-4B: generate" in report
