"""Decode speed with a trained head, beside no drafts and lookup alone, on prompts from a file.

off      speculate=None
lookup   speculate="auto", which for Qwen3.5 includes its MTP head
head     speculate=DraftModel(HEAD), which uses lookup too

`single` sends one request at a time, and counts the tokens after each first one. `batch` sends 32
at once, and counts from their prefill until the last has ended. Replies are greedy, and no engine
sees a prompt twice. As in real use, lookup may copy from an engine's earlier replies.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from inproc_llm import LLM, DraftModel, LLMError, Reply
from inproc_llm.engine.engine import Engine
from inproc_llm.engine.loader.load import LoadedModel
from inproc_llm.settings import Settings
from inproc_llm.spec import make_drafter

from .inputs import model_folder
from .report import hardware, markdown_table, number, progress

_WARM_UP = "Count from one to twenty, and then do it again."


class Contender:
    """An engine of its own on `llm`'s weights, since where those lie can change the speed."""

    def __init__(self, llm: LLM, speculate: Any, max_tokens: int) -> None:
        self.outputs: list[list[int]] = []
        self._llm, self._max_tokens = llm, max_tokens
        self._totals: dict[str, Counter[str]] = {}
        runtime, settings = llm._runtime, Settings(speculate=speculate)
        model = runtime.engine._call(lambda core: core.model).result()
        target = LoadedModel(model=model, info=runtime.info, tokenizer=llm.tokenizer)
        drafter = make_drafter(target, settings)
        self._engine = Engine(target, runtime.engine.sizes, settings, drafter)
        self._answer([_WARM_UP])

    def run(self, workload: str, prompts: list[Any]) -> float:
        """Adds to the workload's totals, and returns this run's tokens a second."""
        started = time.perf_counter()
        replies = self._answer(prompts)
        seconds = time.perf_counter() - started
        self.outputs += [reply.token_ids for reply in replies]
        timed = sum(len(reply.token_ids) for reply in replies)
        if workload == "single":
            timed, seconds = timed - 1, replies[0].timing.total - replies[0].timing.first_token
        totals = self._totals.setdefault(workload, Counter())
        totals.update(timed=timed, seconds=seconds)
        for usage in (reply.usage for reply in replies):
            totals.update(drafted=usage.drafted_tokens, accepted=usage.accepted_tokens)
            totals.update(decoded=usage.completion_tokens - 1)
        return _ratio(timed, seconds)

    def figures(self, workload: str) -> dict[str, float]:
        """Of all runs together, since a median would leave out the replies that repeat most."""
        totals = self._totals[workload]
        steps = totals["decoded"] - totals["accepted"]
        return {
            "tokens/s": _ratio(totals["timed"], totals["seconds"]),
            "% of drafts accepted": 100 * _ratio(totals["accepted"], totals["drafted"]),
            "tokens for each step": _ratio(totals["decoded"], steps),
        }

    def _answer(self, prompts: list[Any]) -> list[Reply]:
        self._llm._runtime.engine = self._engine
        options: dict[str, Any] = {"max_tokens": self._max_tokens, "temperature": 0}
        return self._llm.sync.chat_batch(prompts, progress=False, **options)


def _ratio(above: float, below: float) -> float:
    return above / below if below else 0.0


def table(contenders: dict[str, Contender], workloads: list[str]) -> str:
    rows = []
    for workload in workloads:
        figures = {name: contender.figures(workload) for name, contender in contenders.items()}
        for unit in figures["off"]:
            rows.append([f"{workload} ({unit})", *(number(f[unit]) for f in figures.values())])
        rates = {name: own["tokens/s"] for name, own in figures.items()}
        for base in ("off", "lookup"):
            ratios = (f"{_ratio(rate, rates[base]):.2f}x" for rate in rates.values())
            rows.append([f"{workload}, speed over {base}", *ratios])
    return markdown_table(["", *contenders], rows)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("head", metavar="HEAD", help="a hub id or a folder, as from examples/train_drafter.py")
    add("prompts", type=Path, help="a JSON object on each line, none of which the head has seen")
    add("--field", default="question", help="the key of the prompt in those objects")
    add("--model", default="135M")
    add("--quantize", choices=["int8"], help="the head's weights alone")
    add("--singles", type=int, default=24, help="requests to send one at a time")
    add("--batches", type=int, default=3)
    add("--max-tokens", type=int, default=192)
    add("--quick", action="store_true", help="small sizes, once: only to see that it runs")
    arguments, size = parser.parse_args(), 32
    if arguments.quick:
        arguments.singles, arguments.batches, arguments.max_tokens, size = 1, 1, 16, 4
    try:
        lines = arguments.prompts.read_bytes().splitlines()
        prompts = [json.loads(line)[arguments.field] for line in lines if line.strip()]
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"cannot read {arguments.field!r} from {arguments.prompts}: {error!r}")
    runs = [("single", 1)] * arguments.singles + [("batch", size)] * arguments.batches
    if len(prompts) < (needed := sum(count for _, count in runs)):
        parser.error(f"these sizes need {needed} prompts, and the file has {len(prompts)}")

    llm = LLM(model_folder(arguments.model), dtype="bfloat16", speculate=None)
    head = DraftModel(arguments.head, quantize=arguments.quantize)
    sources = {"off": None, "lookup": "auto", "head": head}
    contenders = {name: Contender(llm, sources[name], arguments.max_tokens) for name in sources}
    names = list(contenders)
    for workload, count in runs:
        chosen, prompts = prompts[:count], prompts[count:]
        rates = [f"{name} {number(contenders[name].run(workload, chosen))}" for name in names]
        progress(f"  {workload} (tokens/s): {', '.join(rates)}")
        names.append(names.pop(0))  # Each gets every place in the order, which cancels a drift.

    workloads = list(dict.fromkeys(workload for workload, _ in runs))
    print(f"\nModel: {arguments.model}\n\n{table(contenders, workloads)}\n\n{hardware()}\n")
    differing = [name for name in sources if contenders[name].outputs != contenders["off"].outputs]
    print(f"Drafts changed the tokens: {differing}" if differing else "Drafts changed no token.")
    # Only the C kernels round alike in every step. Elsewhere a near tie may fall either way.
    return int(bool(differing) and llm.stats().backend == "cpu")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LLMError as error:
        sys.exit(str(error))
