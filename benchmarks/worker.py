"""An engine in a process of its own, so that engines share no threads, imports or memory."""

from __future__ import annotations

import importlib
import json
import os
import random
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from .engines import CONTENDERS
from .workloads import Workloads


class WorkerError(Exception):
    pass


class Worker:
    """Starts the process, and returns once its engine has loaded."""

    def __init__(self, name: str, model_path: Path, environment: Mapping[str, str]) -> None:
        self._name = name
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, name, model_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parent.parent,
            env={**os.environ, **CONTENDERS[name].environment, **environment},
        )
        self.description: str = self._read()["description"]

    def run(self, workload: str, seed: int, seconds: float, shrink: int) -> dict[str, float]:
        if self._process.poll() is not None:
            raise WorkerError(f"{self._name} has failed before.")
        print(json.dumps([workload, seed, seconds, shrink]), file=self._process.stdin, flush=True)
        return self._read()

    def _read(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return dict(json.loads(line))
        raise WorkerError(f"{self._name} ended with status {self._process.wait()}: see above.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        self._process.communicate()


def _serve(name: str, model_path: str) -> None:
    # Engines print, so answers go out through a copy of the descriptor that they cannot reach.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    contender = CONTENDERS[name]
    module, _, kind = contender.engine.partition(".")
    load = getattr(importlib.import_module(f"{__package__}.engines.{module}"), kind)
    engine = load(model_path, **contender.options)
    print(json.dumps({"description": engine.description}), file=answers)
    for line in sys.stdin:
        workload, seed, seconds, shrink = json.loads(line)
        workloads = Workloads(engine, random.Random(f"{workload} {seed}"), seconds, shrink)
        print(json.dumps(getattr(workloads, workload)()), file=answers)


if __name__ == "__main__":
    try:
        _serve(*sys.argv[1:])
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # An engine's threads must not keep the driver waiting.
    os._exit(0)
