"""An earlier commit of this project, built apart, so that one run can measure it beside today's."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from .inputs import CACHE
from .report import progress

LAST_RELEASE = "b494521"


def baseline_environment(commit: str) -> dict[str, str]:
    """The variables with which a Python process imports `inproc_llm` as it was at `commit`."""
    checkout = Path(__file__).resolve().parents[1]
    resolve = ["git", "rev-parse", "--verify", f"{commit}^{{commit}}"]
    full_hash = subprocess.check_output(resolve, cwd=checkout, text=True).strip()
    site = (CACHE / "baseline" / full_hash).resolve()
    if not site.exists():
        progress(f"Building commit {commit}")
        options = ["-q", "--no-deps", "--no-build-isolation", "--target", str(site)]
        source = f"git+{checkout.as_uri()}@{full_hash}"
        subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return {"PYTHONPATH": str(site)}
