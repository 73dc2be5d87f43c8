"""Five-shot GSM8K in process, through the real SMG router, and through a prefill/decode pair.

It asks as SmolLM2's authors did with lighteval: the examples are turns of a chat, decoding is
greedy, and an answer is right if its number after "####" is. A file is JSON Lines, JSON, CSV or
Parquet, with the fields `question` and `answer`.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import hashlib
import json
import math
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from tqdm import tqdm

from inproc_llm import LLM

from .gsm8k_problems import STOP, Problem, conversation, final_number, read_problems
from .inputs import model_folder
from .report import cores, hardware, markdown_table

MODES = ("in-process", "router", "pair")
Messages = list[dict[str, str]]
Ask = Callable[[Messages], str]


class Setup:
    """The model and the options, which every mode shares."""

    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self._folder, self._dtype = folder.resolve(), arguments.dtype
        self._protocol = arguments.protocol
        self._options = {"temperature": 0, "max_tokens": arguments.max_tokens, "stop": [STOP]}
        # The examples show no reasoning, and the router is given no parser for it.
        self._template = {"chat_template_kwargs": {"enable_thinking": False}}

    def key(self, mode: str, messages: Messages) -> str:
        """Covers all that an answer depends on, so that a stored one is of the same request."""
        way = mode if mode == "in-process" else f"{mode} {self._protocol}"
        weights = sorted(path.stat().st_mtime_ns for path in self._folder.glob("*.safetensors"))
        request = [way, str(self._folder), weights, self._dtype, self._options, messages]
        return hashlib.sha256(json.dumps(request).encode()).hexdigest()

    def start(self, mode: str) -> contextlib.AbstractContextManager[Ask]:
        return self._in_process() if mode == "in-process" else self._routed(mode == "pair")

    @contextlib.contextmanager
    def _in_process(self) -> Iterator[Ask]:
        with LLM(self._folder, dtype=self._dtype) as llm:
            yield lambda messages: llm.sync.chat(messages, **self._options, **self._template).text

    @contextlib.contextmanager
    def _routed(self, pair: bool) -> Iterator[Ask]:
        from tests.rpc.fleet import router, worker_processes

        def ask(messages: Messages) -> str:
            reply = gateway.chat(messages, **self._options, extra_body=self._template, timeout=None)
            return reply.choices[0].message.content or ""

        roles = ("--role prefill", "--role decode") if pair else ("",)
        flags = (f"--dtype {self._dtype} {role}" for role in roles)
        with worker_processes(
            self._folder, *flags, protocol=self._protocol, threads=cores()
        ) as workers:
            places = {"prefill": workers[:1], "decode": workers[1:]} if pair else {}
            # On a CPU a prompt can take longer than the router's patience with a silent worker.
            with router(() if pair else workers, "--worker-wedge-secs", 0, **places) as gateway:
                yield functools.partial(_transferred, ask, workers[1]) if pair else ask


def _transferred(ask: Ask, decode: Any, messages: Messages) -> str:
    """A decode worker whose transfer fails runs the prompt itself, which would hide the fault."""
    text = ask(messages)
    if decode.stats()["transfer_fallbacks"]:
        raise RuntimeError("A KV transfer failed, so the pair's answers would not be a pair's.")
    return text


class Answers:
    """Answers by their keys. With a file, each is appended at once, for a later run to skip."""

    def __init__(self, path: Path | None) -> None:
        self.texts: dict[str, str] = {}
        self._path = path
        if path is None:
            return
        path.touch()
        whole, _, torn = path.read_bytes().rpartition(b"\n")
        try:
            self.texts = {row["key"]: row["text"] for row in map(json.loads, whole.splitlines())}
            ours = b'{"key": "'.startswith(torn[:9])
        except (ValueError, KeyError, TypeError):
            ours = False
        if not ours:
            raise ValueError(f"{path} is not a file of this command's answers: name another.")
        with path.open("r+b") as file:  # A run that was killed may have left half of a line.
            file.truncate(path.stat().st_size - len(torn))

    def add(self, key: str, mode: str, problem: int, text: str) -> None:
        self.texts[key] = text
        if self._path is not None:
            row = {"key": key, "mode": mode, "problem": problem, "text": text}
            with self._path.open("a") as file:
                print(json.dumps(row), file=file)


def answer_all(
    setup: Setup, mode: str, chats: Sequence[Messages], answers: Answers, concurrency: int
) -> list[str]:
    keys = [setup.key(mode, messages) for messages in chats]
    if missing := [place for place, key in enumerate(keys) if key not in answers.texts]:
        # The engine closes first, which ends the open requests of a run that is interrupted.
        with ThreadPoolExecutor(concurrency) as pool, setup.start(mode) as ask:
            asked = {pool.submit(ask, chats[place]): place for place in missing}
            done = len(keys) - len(missing)
            try:
                for future in tqdm(as_completed(asked), mode, len(keys), initial=done):
                    place = asked[future]
                    answers.add(keys[place], mode, place + 1, future.result())
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
    return [answers.texts[key] for key in keys]


def table(problems: Sequence[Problem], texts: dict[str, list[str]]) -> str:
    """Each mode's accuracy with its standard error, and how it differs from the first mode."""
    first, count = next(iter(texts)), len(problems)
    numbers = {mode: list(map(final_number, texts[mode])) for mode in texts}
    expected = [final_number(problem.answer) for problem in problems]

    def differing(ours: Sequence[Any], theirs: Sequence[Any]) -> int:
        return sum(a != b for a, b in zip(ours, theirs, strict=True))

    def row(mode: str) -> list[str]:
        right = count - differing(numbers[mode], expected)
        share = right / count
        error = math.sqrt(share * (1 - share) / max(count - 1, 1))
        others = [str(differing(found[mode], found[first])) for found in (numbers, texts)]
        cells = [mode, f"{right} of {count}", f"{share:.1%} ± {error:.1%}"]
        return [*cells, str(numbers[mode].count(None)), *(["", ""] if mode == first else others)]

    header = ["", "right", "accuracy ± standard error", "no final number"]
    header += [f"numbers unlike {first}", f"texts unlike {first}"]
    return markdown_table(header, map(row, texts))


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return count


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gsm8k",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("test", type=Path, help="the problems to answer")
    add("train", type=Path, help="the problems that the examples are drawn from")
    add("--model", default="1.7B", help="a hub id, a folder, or SmolLM2's 135M, 360M or 1.7B")
    add("--dtype", default="auto")
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--protocol", choices=("sglang", "tokenspeed"), default="sglang")
    add("--limit", type=_at_least(1), help="answer only the first so many problems")
    add("--shots", type=_at_least(0), default=5)
    add("--seed", type=int, default=0, help="of the draw of the examples")
    add("--max-tokens", type=_at_least(1), default=256)
    add("--concurrency", type=_at_least(1), default=32, help="requests that are open at once")
    add("--answers", type=Path, help="a file that keeps each answer; run again to resume")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        problems = read_problems(arguments.test)[: arguments.limit]
        # An example that is also asked would give its answer away.
        asked = {problem.question for problem in problems}
        pool = [p for p in read_problems(arguments.train) if p.question not in asked]
        if len(pool) < arguments.shots:
            raise ValueError(
                f"{arguments.train} has {len(pool)} problems that are not among those to answer, "
                f"and --shots is {arguments.shots}."
            )
        answers = Answers(arguments.answers)
        setup = Setup(model_folder(arguments.model), arguments)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    examples = random.Random(arguments.seed).sample(pool, arguments.shots)
    chats = [conversation(examples, problem) for problem in problems]
    texts: dict[str, list[str]] = {}
    try:
        for mode in arguments.modes:
            texts[mode] = answer_all(setup, mode, chats, answers, arguments.concurrency)
    finally:  # An interrupted run still shows the modes that it has finished.
        if texts:
            print(f"\nModel: {arguments.model}. Shots: {arguments.shots}.\n")
            print(f"{table(problems, texts)}\n\n{hardware()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
