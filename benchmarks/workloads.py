"""What is measured inside an engine's process. Every engine gets the same requests for a seed."""

from __future__ import annotations

import random
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from .engines import Engine
from .inputs import Prompted, random_batch, random_request
from .report import Figures

DECODE_ROW = "single, after the first token (tokens/s)"
PEAK_ROW = "peak resident memory (MB)"
IMPORTS_ROW = "of which imports (MB)"
MEMORY_TOKENS = (1024, 8)
_IMPORT_ALL = """
import contextlib, importlib, psutil, sys
for name in sys.stdin.read().split():
    with contextlib.suppress(Exception):
        importlib.import_module(name)
print(psutil.Process().memory_info().rss)
"""


class Arrivals:
    """Notes when tokens come, and asks for a stop `seconds` after the first."""

    def __init__(self, seconds: float = float("inf")) -> None:
        self.started = time.perf_counter()
        self.first = self.last = 0.0
        self.later_tokens = 0
        self._seconds = seconds

    def __call__(self, count: int) -> bool:
        self.last = time.perf_counter()
        if self.first:
            self.later_tokens += count
        else:
            self.first = self.last
        return self.last - self.first > self._seconds

    @property
    def decode_rate(self) -> float:
        return self.later_tokens / (self.last - self.first)


@dataclass
class Workloads:
    """One method a workload. Decoding is cut off after `seconds`, which only flatters an engine."""

    engine: Engine
    rng: random.Random
    seconds: float
    shrink: int

    def first_token(self) -> Figures:
        self._stream(random_request(self.rng, 32, 1))
        return {}

    def warm_up(self) -> Figures:
        self.engine.batch([random_request(self.rng, 40, 3), random_request(self.rng, 9, 2)])
        return {}

    def single(self) -> Figures:
        overall, decode = self._single(sampled=False)
        return {"single (tokens/s)": overall, DECODE_ROW: decode}

    def sampled(self) -> Figures:
        return {"single, sampled (tokens/s)": self._single(sampled=True)[0]}

    def long(self) -> Figures:
        request = self._request(4000, 64)
        arrivals = self._stream(request)
        return {
            "long prompt, prefill (tokens/s)": len(request.prompt)
            / (arrivals.first - arrivals.started),
            "long prompt, then decode (tokens/s)": arrivals.decode_rate,
        }

    def prefill(self) -> Figures:
        request = self._request(1024, 1)
        arrivals = self._stream(request)
        return {"prefill (tokens/s)": len(request.prompt) / (arrivals.first - arrivals.started)}

    def batch(self) -> Figures:
        requests = random_batch(self.rng, 32 if self.shrink == 1 else 4, self.shrink)
        started = time.perf_counter()
        lengths = [len(output) for output in self.engine.batch(requests)]
        seconds = time.perf_counter() - started
        assert lengths == [request.output_tokens for request in requests], lengths
        return {"batch (tokens/s)": sum(lengths) / seconds}

    def busy(self) -> Figures:
        return {"busy, greedy (% of idle speed)": self._busy_share(sampled=False)}

    def busy_sampled(self) -> Figures:
        return {"busy, sampled (% of idle speed)": self._busy_share(sampled=True)}

    def idle(self) -> Figures:
        self._stream(self._request(32, 2))
        time.sleep(0.2)
        before, started = time.process_time(), time.perf_counter()
        time.sleep(1)
        share = (time.process_time() - before) / (time.perf_counter() - started)
        return {"idle (% of a core)": round(100 * share, 1)}

    def memory(self) -> Figures:
        """Means something only as a process's first workload."""
        self._stream(self._request(*MEMORY_TOKENS))
        return {PEAK_ROW: peak_resident_bytes() / 1e6, IMPORTS_ROW: import_bytes() / 1e6}

    def _request(self, prompt_tokens: int, output_tokens: int) -> Prompted:
        fewer = max(output_tokens // self.shrink, min(output_tokens, 8))
        return random_request(self.rng, prompt_tokens // self.shrink, fewer)

    def _stream(self, request: Prompted, sampled: bool = False) -> Arrivals:
        arrivals = Arrivals(self.seconds)
        self.engine.stream(request, sampled, arrivals)
        return arrivals

    def _single(self, sampled: bool) -> tuple[float, float]:
        """Output tokens a second: over the whole request, and after its first token."""
        self._stream(random_request(self.rng, 4, 2), sampled)
        request = self._request(32, 128)
        arrivals = self._stream(request, sampled)
        decoding = (request.output_tokens - 1) / arrivals.decode_rate
        total = arrivals.first - arrivals.started + decoding
        return request.output_tokens / total, arrivals.decode_rate

    def _busy_share(self, sampled: bool) -> float:
        """A thread streams, first beside a waiting main thread and then beside a spinning one."""
        idle = self._beside_main_thread(sampled, self.seconds / 4, spin=False)
        return 100 * self._beside_main_thread(sampled, self.seconds / 2, spin=True) / idle

    def _beside_main_thread(self, sampled: bool, seconds: float, spin: bool) -> float:
        """It spins until the run stops, or for ten times `seconds`; past that, this is a bound."""
        arrivals, begun = Arrivals(seconds), threading.Event()

        def on_tokens(count: int) -> bool:
            stop = arrivals(count)
            begun.set()
            return stop

        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(self.engine.stream, self._request(32, 128), sampled, on_tokens)
            run.add_done_callback(lambda _: begun.set())
            begun.wait()
            while spin and not run.done() and time.perf_counter() - arrivals.first < 10 * seconds:
                for _ in range(10_000):
                    pass
            run.result()
        return arrivals.decode_rate


def peak_resident_bytes() -> int:
    """This process's peak, and what its children hold now."""
    children = sum(int(c.memory_info().rss) for c in psutil.Process().children(recursive=True))
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + children
    # On Linux, `ru_maxrss` starts from the parent's.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return int(peak) * 1024 + children


def import_bytes() -> int:
    """The size of a process that imports what this one has, lazily or not, and does no more."""
    names = " ".join(name for name in list(sys.modules) if "__main__" not in name)
    command = [sys.executable, "-W", "ignore", "-c", _IMPORT_ALL]
    return int(subprocess.check_output(command, input=names, text=True).split()[-1])
