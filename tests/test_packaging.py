"""The package as users get it: built, installed elsewhere, and run outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import SMOL

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
JOB = f"""
import inproc_llm
llm = inproc_llm.LLM({SMOL!r})
print(inproc_llm.__file__, llm.stats().backend, sep="\\n")
print(llm.sync.chat("What is the capital of France?", max_tokens=12))
"""


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def install_and_chat(requirement, folder, **environment):
    """Returns the back end that answered, and what was logged."""
    site = folder / "site"
    options = ("--no-deps", "--no-build-isolation", "--no-cache-dir", "--target", site)
    python("-m", "pip", "install", *options, requirement, cwd=folder, **environment)
    done = python("-c", JOB, cwd=folder, PYTHONPATH=str(site))
    location, backend, answer = done.stdout.split("\n", 2)
    assert Path(location).is_relative_to(site)
    assert (site / "inproc_llm" / "py.typed").exists()
    assert "Paris" in answer
    return backend, done.stderr


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return folder


def test_from_a_wheel(dist, tmp_path):
    (wheel,) = dist.glob("*-cp311-abi3-*.whl")
    assert install_and_chat(wheel, tmp_path)[0] == "cpu"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_from_a_git_url(tmp_path):
    assert install_and_chat(f"git+{ROOT.as_uri()}", tmp_path)[0] == "cpu"


def test_without_a_compiler_it_installs_and_warns_once(dist, tmp_path):
    (sdist,) = dist.glob("*.tar.gz")
    backend, log = install_and_chat(sdist, tmp_path, CC="false")
    assert backend == "reference"
    assert log.count("The C kernels are not available") == 1
