"""`benchmarks/gpu_check.py` and `make test-gpu`, as far as they run without a GPU."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from transformers import AutoConfig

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
from inproc_llm.engine.models.config import read_model_config
from tests.chat.support import DATA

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
    for row in (rows.SECOND_BATCH_ROW, rows.prefill_row(8192), rows.decode_row(64, 512)):
        assert float(cells[row][0].replace(",", "")) > 0
    for drafter in (rows.EAGLE3, rows.DFLASH, "7 given drafts"):
        assert float(cells[rows.draft_cost_row(drafter)][0].replace(",", "")) > 0
    for row in (rows.adapter_row(32), f"int4, {rows.prefill_row(4096)}"):
        assert float(cells[row][0].replace(",", "")) > 0
    for count in rows.BATCH_SIZES:
        assert float(cells[rows.option_row("a penalty", count)][0].replace(",", "")) > 0


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_tests_for_a_card_pass_on_a_stand_in(pytestconfig):
    options = [f"PYTHON={sys.executable}", "DEVICE=cpu", "ARGS=-q -p tests.like_a_card"]
    run = subprocess.run(
        ["make", "test-gpu", *options], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr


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
        rows.SAMPLED_ROW: 240,
        rows.READ_ROW: 8,
        rows.BATCH_ROW: 9000,
        rows.START_ROW: 9,
        rows.draft_cost_row(rows.EAGLE3): 135,
        rows.draft_cost_row(rows.DFLASH): 145,
    }
    report = summarize(
        [
            CheckResult(Part("machine", 1), "A card", None, {rows.BANDWIDTH_ROW: 2500}),
            CheckResult(Part(OURS, 1, "Qwen3-4B"), "all", None, ours),
            CheckResult(Part(CONTINUOUS, 1, "Qwen3-4B"), "batch", None, {rows.CUT_BATCH_ROW: 3000}),
            CheckResult(Part("parity", 1, "Qwen3-4B"), "generate", "It broke.", {}),
            CheckResult(
                Part("large", 1, "Qwen3.5-9B"), "prefill", None, {rows.prefill_row(4096): 31e3}
            ),
        ]
    )
    assert "at one request (%) | 80 |" in report
    assert f"| {rows.SAMPLED_ROW} | at least 300 | 240 | MISSED |" in report
    assert "continuous batching | at least 2 | 3 | met |" in report
    assert f"| {rows.START_ROW} | at most 10 | 9 | met |" in report
    assert f"| {rows.COLD_START_ROW} | at most 15 |  | not measured |" in report
    assert f"| {rows.prefill_row(4096)} | at least 30,000 | 31,000 | met |" in report
    assert f"| {rows.draft_cost_row(rows.EAGLE3)} | at most 140 | 135 | met |" in report
    assert f"| {rows.draft_cost_row(rows.DFLASH)} | at most 140 | 145 | MISSED |" in report
    assert "FAILED parity Qwen3-4B: generate" in report


@pytest.mark.parametrize("name", FULL.large_models)
def test_the_large_models_have_their_published_configs(name):
    path = DATA / "configs" / name / "config.json"
    if not path.exists():
        pytest.skip("needs the real models' configs")
    published = json.loads(path.read_text())
    ours, theirs = (
        read_model_config(AutoConfig.for_model(**config))
        for config in (FULL.large_models[name], published.get("text_config", published))
    )
    sizes = ("layers", "hidden_size", "query_heads", "kv_heads", "head_dim", "vocab_size")
    assert [getattr(ours, size) for size in sizes] == [getattr(theirs, size) for size in sizes]
