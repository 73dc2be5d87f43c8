"""Runs the workloads on this engine and its peers, in turns, in bf16 on the CPU with drafts off.

single        32 random tokens in, 128 out, greedy, streamed
sampled       the same with temperature, top-k and top-p
prefill       1,024 in, 1 out
batch         32 requests at once, 64-256 in and 32-128 out
long          4,000 in, 64 out
start         from the start of a process to its first token, files cached
memory        a fresh process's peak for 1,024 in and 8 out; its limit is 1.15 times the
              weights, plus the KV in use, plus the imports
busy          decoding while the main thread runs a pure-Python loop; also busy_sampled
idle          CPU use with no request open
bandwidth     the best rate of reading memory, and the share of it that `single` reaches
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import sys
import time
from pathlib import Path

from .bandwidth import read_bandwidth
from .baseline import LAST_RELEASE, baseline_environment
from .engines import CONTENDERS
from .gguf_files import gguf_path
from .inputs import CACHE, ModelSize, model_folder
from .report import Figures, Results, progress
from .worker import Worker, WorkerError
from .workloads import DECODE_ROW, IMPORTS_ROW, MEMORY_TOKENS, PEAK_ROW

WORKLOADS = (
    *("single", "bandwidth", "sampled", "prefill", "batch", "long"),
    *("start", "memory", "busy", "busy_sampled", "idle"),
)
USUAL_ENGINES = (
    "inproc transformers transformers-cb llama.cpp llama.cpp-f16 llama.cpp-no-flash vllm"
)
_STEADY = ("memory", "idle")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="360M", help="a hub id, a folder, or SmolLM2's 135M, 360M or 1.7B")
    add(
        "--engines",
        nargs="+",
        choices=CONTENDERS,
        default=USUAL_ENGINES.split(),
        metavar="NAME",
        help=f"the first is compared with the rest; any of\n{' '.join(CONTENDERS)}",
    )
    add("--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help="default: all")
    add("--repeats", type=int, default=3)
    add("--budget", type=float, default=20, help="seconds of repeats for an engine on a workload")
    add("--seconds", type=float, default=4, help="a single request's decoding is cut off here")
    add(
        "--llama-avx2",
        type=Path,
        default=CACHE / "llama-avx2",
        help="the `pip install --target` folder of an AVX2-only llama-cpp-python",
    )
    add("--baseline", default=LAST_RELEASE, help="the commit that the engine `baseline` runs")
    add("--quick", action="store_true", help="small sizes, once: only to see that it runs")
    return parser.parse_args()


class Comparison:
    def __init__(self, arguments: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self._arguments = arguments
        self._folder = model_folder(arguments.model)
        self._size = ModelSize.of(self._folder)
        self._shrink = 16 if arguments.quick else 1
        self._workers: dict[str, Worker] = {}
        self.notes: list[str] = []
        self.failed = False
        for name in arguments.engines:
            if missing := self._missing(name):
                self._note(f"{name}: not measured, since {missing} is not installed")
                continue
            try:
                worker = stack.enter_context(self._start(name))
                self._ask(worker, "warm_up", 0)
            except (WorkerError, ValueError) as error:
                self._fail(name, "loading", error)
            else:
                self._workers[name] = worker
                self._note(f"{name}: {worker.description}")
        self.results = Results(self._workers)

    def measure(self, workload: str) -> None:
        arguments = self._arguments
        runs = {
            name: functools.partial(self._run, name, workload)
            for name in self._workers
            if arguments.workloads or workload in (CONTENDERS[name].usual_workloads or WORKLOADS)
        }
        repeats = 1 if arguments.quick or workload in _STEADY else arguments.repeats
        self.results.interleave(runs, repeats, arguments.budget)

    def _missing(self, name: str) -> str | None:
        contender, avx2 = CONTENDERS[name], self._arguments.llama_avx2
        if contender.options.get("avx2_only") and not avx2.joinpath("llama_cpp").is_dir():
            return f"an AVX2-only build in {avx2}"
        packages = [contender.package, *(["gguf"] if contender.gguf_type else [])]
        return next((p for p in packages if importlib.util.find_spec(p) is None), None)

    def _start(self, name: str) -> Worker:
        contender = CONTENDERS[name]
        path = gguf_path(self._folder, contender.gguf_type) if contender.gguf_type else self._folder
        if name == "baseline":
            return Worker(name, path.absolute(), baseline_environment(self._arguments.baseline))
        avx2 = {"PYTHONPATH": str(self._arguments.llama_avx2.resolve())}
        return Worker(name, path.absolute(), avx2 if contender.options.get("avx2_only") else {})

    def _ask(self, worker: Worker, workload: str, repeat: int) -> Figures:
        seconds = 0.5 if self._arguments.quick else self._arguments.seconds
        return worker.run(workload, repeat, seconds, self._shrink)

    def _run(self, name: str, workload: str, repeat: int) -> Figures:
        try:
            if workload == "start":
                started = time.perf_counter()
                with self._start(name) as worker:
                    self._ask(worker, "first_token", repeat)
                    return {"start (s)": time.perf_counter() - started}
            if workload == "bandwidth":
                return self._bandwidth(name, repeat)
            if workload == "memory":
                with self._start(name) as worker:
                    return self._memory(name, worker)
            return self._ask(self._workers[name], workload, repeat)
        except WorkerError as error:
            self._fail(name, workload, error)
            return {}

    def _memory(self, name: str, worker: Worker) -> Figures:
        figures = self._ask(worker, "memory", 0)
        weights = self._size.weights * CONTENDERS[name].bytes_per_weight
        kv = 2 * self._size.kv_per_token * sum(MEMORY_TOKENS) // self._shrink
        limit = (1.15 * weights + kv) / 1e6 + figures[IMPORTS_ROW]
        return {**figures, "peak memory (% of its limit)": 100 * figures[PEAK_ROW] / limit}

    def _bandwidth(self, name: str, repeat: int) -> Figures:
        """A shared machine's bandwidth drifts, so it is measured on both sides of the decoding."""
        size = (1 << 30) // self._shrink
        before = read_bandwidth(size, passes=1)
        rate = self._ask(self._workers[name], "single", repeat)[DECODE_ROW]
        best = max(before, read_bandwidth(size, passes=1))
        read = self._size.read_per_token * CONTENDERS[name].bytes_per_weight
        return {
            "memory bandwidth (GB/s)": best / 1e9,
            "weights read (% of bandwidth)": 100 * rate * read / best,
        }

    def _note(self, note: str) -> None:
        self.notes.append(note)
        progress(note)

    def _fail(self, name: str, doing: str, error: Exception) -> None:
        self.failed = True
        self._note(f"{name}: FAILED in {doing}: {error}")


def main() -> int:
    arguments = parse_arguments()
    with contextlib.ExitStack() as stack:
        comparison = Comparison(arguments, stack)
        try:
            for workload in WORKLOADS:
                if workload in (arguments.workloads or WORKLOADS):
                    comparison.measure(workload)
        finally:  # An interrupted run still shows what it has.
            sizes = ", at --quick sizes that measure nothing" if arguments.quick else ""
            print(f"\nModel: {arguments.model}{sizes}\n\n{comparison.results.markdown()}\n")
            print("\n".join(f"- {note}" for note in comparison.notes))
    return int(comparison.failed)


if __name__ == "__main__":
    sys.exit(main())
