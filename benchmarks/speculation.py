"""Decode speed on real text with drafts on and off, beside transformers' two ways of drafting.

off                    speculate=None
lookup                 speculate="auto"
draft-model            speculate=DraftModel(--draft)
transformers           `generate` with no drafts
transformers-lookup    its prompt lookup
transformers-assisted  its assisted generation, with --draft

`batch` is the main benchmark's 32 random requests, whose outputs tend to repeat themselves;
`chat_batch` is 32 open questions. Both count prefill too, and run on this engine only.
"""

from __future__ import annotations

import argparse
import asyncio
import functools
import random
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch

from inproc_llm import LLM, DraftModel
from inproc_llm.engine.core import EngineCore
from inproc_llm.engine.engine import Engine
from inproc_llm.engine.loader.load import LoadedModel
from inproc_llm.settings import Settings
from inproc_llm.spec import make_drafter

from .engines.hugging_face import ReportTokens, load
from .engines.inproc import run_batch
from .inputs import Prompted, model_folder, random_batch
from .report import Figures, Results
from .texts import QUESTIONS, TEXTS
from .workloads import Arrivals

OURS = ("off", "lookup", "draft-model")
PEERS = ("transformers", "transformers-lookup", "transformers-assisted")
BATCHES = ("batch", "chat_batch")
_WARM_UP = "Count from one to twenty, and then do it again."


class Ours:
    """`outputs` is shared by all our contenders, which must write the same tokens.

    Each has an engine of its own on one copy of the weights, since where those lie in memory can
    change the speed by a fifth.
    """

    def __init__(
        self, llm: LLM, name: str, arguments: argparse.Namespace, outputs: dict[Any, Any]
    ) -> None:
        self.llm = llm
        self.differs: set[str] = set()
        self._arguments = arguments
        self._outputs = outputs
        speculate: Any = {"off": None, "lookup": "auto"}.get(name)
        if name == "draft-model":
            speculate = DraftModel(model_folder(arguments.draft))
        runtime = llm._runtime
        model = runtime.engine._call(lambda core: core.model).result()
        target = LoadedModel(model=model, info=runtime.info, tokenizer=llm.tokenizer)
        settings = Settings(speculate=speculate)
        drafter = make_drafter(target, settings)
        self._engine = Engine(target, runtime.engine.sizes, settings, drafter)
        self._start_afresh()
        llm.sync.chat(_WARM_UP, max_tokens=arguments.max_tokens // 4, temperature=0)

    def run(self, workload: str, repeat: int) -> Figures:
        before = self._engine.stats()
        rate, output = (self._batch if workload in BATCHES else self._texts)(workload, repeat)
        if self._outputs.setdefault((workload, repeat), output) != output:
            self.differs.add(workload)
        after = self.llm.stats()
        figures = {f"{workload} (tokens/s)": rate}
        if drafted := after.drafted_tokens - before.drafted_tokens:
            accepted = after.accepted_tokens - before.accepted_tokens
            figures[f"{workload}, drafts accepted (%)"] = 100 * accepted / drafted
        return figures

    def _texts(self, workload: str, repeat: int) -> tuple[float, list[list[int]]]:
        replies = []
        for text in TEXTS[workload]:
            self._start_afresh()
            replies.append(
                self.llm.sync.chat(text, max_tokens=self._arguments.max_tokens, temperature=0)
            )
        seconds = sum(reply.timing.total - reply.timing.first_token for reply in replies)
        outputs = [reply.token_ids for reply in replies]
        return sum(len(output) - 1 for output in outputs) / seconds, outputs

    def _batch(self, workload: str, repeat: int) -> tuple[float, list[list[int]]]:
        count, shrink = (4, 8) if self._arguments.quick else (32, 1)
        requests = random_batch(random.Random(repeat), count, shrink)
        if workload == "chat_batch":
            requests = [
                Prompted(self.llm.tokenize_chat(q), 64 // shrink) for q in QUESTIONS[:count]
            ]
        self._start_afresh()
        started = time.perf_counter()
        outputs = asyncio.run(run_batch(self.llm, requests))
        return sum(map(len, outputs)) / (time.perf_counter() - started), outputs

    def _start_afresh(self) -> None:
        """Take a turn, with no cached prefix and no recent output to know an answer from."""

        def take(core: EngineCore) -> None:
            core.pool.forget_prefixes()
            if core.drafter is not None:
                core.drafter.free_memory()

        self.llm._runtime.engine = self._engine
        self._engine._call(take, "accepted").result()


class Peer:
    def __init__(self, name: str, arguments: argparse.Namespace, model: Any, llm: LLM) -> None:
        self._model, self._llm, self._max_tokens = model, llm, arguments.max_tokens
        self._drafting: dict[str, Any] = {}
        if name == "transformers-lookup":
            self._drafting = {"prompt_lookup_num_tokens": 10}
        elif name == "transformers-assisted":
            self._drafting = {
                "assistant_model": load(str(model_folder(arguments.draft)), arguments.peer_dtype)
            }
        self._generate(_WARM_UP, 4)

    def run(self, workload: str, repeat: int) -> Figures:
        runs = [self._generate(text, self._max_tokens) for text in TEXTS[workload]]
        seconds = sum(run.last - run.first for run in runs)
        return {f"{workload} (tokens/s)": sum(run.later_tokens for run in runs) / seconds}

    def _generate(self, text: str, max_tokens: int) -> Arrivals:
        prompt, arrivals = self._llm.tokenize_chat(text), Arrivals()
        self._model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=max_tokens,
            do_sample=False,
            streamer=ReportTokens(arrivals),
            **self._drafting,
        )
        return arrivals


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="360M")
    add("--draft", default="135M")
    add("--engines", nargs="+", choices=OURS[1:] + PEERS, default=["lookup", PEERS[1]])
    add("--workloads", nargs="+", choices=[*TEXTS, *BATCHES], default=[*TEXTS, *BATCHES])
    add("--peer-dtype", default="bfloat16", help="float32 is faster without bf16 instructions")
    add("--max-tokens", type=int, default=128)
    add("--repeats", type=int, default=3)
    add("--budget", type=float, default=20, help="seconds of repeats for an engine on a workload")
    add("--quick", action="store_true", help="small sizes, once: only to see that it runs")
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.max_tokens, arguments.repeats = 16, 1

    names: Sequence[str] = ["off", *arguments.engines]
    outputs: dict[Any, Any] = {}
    llm = LLM(model_folder(arguments.model), dtype="bfloat16", speculate=None)
    ours = {name: Ours(llm, name, arguments, outputs) for name in names if name in OURS}
    folder = str(model_folder(arguments.model))
    model = load(folder, arguments.peer_dtype) if set(names) & set(PEERS) else None
    peers = {name: Peer(name, arguments, model, llm) for name in names if name in PEERS}
    results = Results([*ours, *peers])
    try:
        for workload in arguments.workloads:
            engines = ours if workload in BATCHES else ours | peers
            runs = {name: functools.partial(e.run, workload) for name, e in engines.items()}
            results.interleave(runs, arguments.repeats, arguments.budget)
    finally:
        print(f"\nModel: {arguments.model}\n\n{results.markdown(of_first=True)}\n")
    differing = {name: sorted(engine.differs) for name, engine in ours.items() if engine.differs}
    print(f"Drafts changed the tokens: {differing}" if differing else "Drafts changed no token.")
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
