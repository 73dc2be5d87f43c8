"""Five-shot multiple choice in lm-eval: `InprocLM` against its `HFLM`, on the CPU.

The questions are made up, with four choices. How much of a prompt is shared depends on the task:

fixed examples   as in MMLU: the same examples for all, and a letter as the answer
worded choices   as in ARC: each question draws its own examples, and the choices' words are scored
nothing shared   each question draws its own examples, and the answer is a letter

This engine runs in bf16. HFLM runs in the dtype and at the batch size that were fastest in a trial,
and scores all of a question's letters in one pass. The time is that of `lm_eval.evaluate`. Every
run has new questions and examples, so none finds an earlier run's prompts cached.
"""

from __future__ import annotations

import argparse
import functools
import logging
import random
import sys
import time
from collections.abc import Sequence
from typing import Any

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from inproc_llm.integrations.lm_eval import InprocLM

from .inputs import model_folder
from .report import Figures, Results, progress

TARGET = 3
TASKS = ("fixed examples", "worded choices", "nothing shared")
_SHOTS = 5
_PLACES = "bakery library harbour orchard workshop museum school market".split()  # noqa: SIM905
_THINGS = "boxes tickets lamps baskets chairs bottles maps ropes".split()  # noqa: SIM905


def _question(rng: random.Random) -> dict[str, Any]:
    place, things = rng.choice(_PLACES), rng.choice(_THINGS)
    had, sold, came = rng.randint(50, 99), rng.randint(10, 40), rng.randint(10, 40)
    text = (
        f"{had} {things} were in the {place} on Monday. It sold {sold}, and then got {came} more."
    )
    text += " Nothing else came or went." * rng.randint(0, 2) + " How many has it now?"
    left = had - sold + came
    counts = [left + miss for miss in rng.sample([0, *rng.sample(range(1, 9), 3)], 4)]
    choices = [f"{count} {things} in all" for count in counts]
    return {"question": text, "choices": choices, "answer": counts.index(left)}


def make_task(kind: str, questions: int, seed: str) -> Any:
    rng = random.Random(seed)
    sizes = {"train": _SHOTS if kind == "fixed examples" else 1000, "test": questions}
    splits = {name: [_question(rng) for _ in range(size)] for name, size in sizes.items()}
    data = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    lettered = kind != "worded choices"
    listed = "".join(f"{letter}. {{{{choices[{i}]}}}}\n" for i, letter in enumerate("ABCD"))
    task = {
        "task": "questions",
        "custom_dataset": lambda **_: data,
        "output_type": "multiple_choice",
        "test_split": "test",
        "fewshot_split": "train",
        "num_fewshot": _SHOTS,
        "fewshot_config": {"sampler": "first_n" if kind == "fixed examples" else "default"},
        "doc_to_text": "Question: {{question}}\n" + listed * lettered + "Answer:",
        "doc_to_choice": list("ABCD") if lettered else "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    loaded = TaskManager(include_defaults=False).load([task])
    loaded["tasks"]["questions"].set_fewshot_seed(0)
    return loaded


def evaluate(model: Any, kind: str, questions: int, seed: str) -> tuple[float, list[float]]:
    """The questions for a second, and the logprob of each choice."""
    task, started = make_task(kind, questions, seed), time.perf_counter()
    samples = lm_eval.evaluate(model, task, bootstrap_iters=0)["samples"]["questions"]
    rate = questions / (time.perf_counter() - started)
    return rate, [logprob for sample in samples for logprob, _ in sample["filtered_resps"]]


def fastest_peer(folder: str) -> tuple[str, HFLM]:
    """Without bf16 instructions, torch is faster in float32."""
    peers = {dtype: HFLM(folder, device="cpu", dtype=dtype) for dtype in ("bfloat16", "float32")}
    rates = {}
    for dtype, peer in peers.items():
        rates[dtype] = max(evaluate(peer, TASKS[0], 1, "trial")[0] for _ in range(2))
        progress(f"  HFLM in {dtype}: {rates[dtype]:.3g} questions/s")
    best = max(rates, key=rates.__getitem__)
    return best, peers[best]


def best_batch_size(peer: HFLM, kind: str, sizes: list[int]) -> int:
    """Each size gets the same questions: as many as fill one batch of the largest."""
    questions = max(max(sizes) // (4 if kind == "worded choices" else 1), 1)
    rates = {}
    for size in sizes:
        peer.batch_size_per_gpu = size
        rates[size], _ = evaluate(peer, kind, questions, "trial")
        progress(f"  {kind}: HFLM at batch size {size}, {rates[size]:.3g} questions/s")
    return max(rates, key=rates.__getitem__)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.harness",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="135M")
    add("--tasks", nargs="+", choices=TASKS, default=TASKS, metavar="NAME")
    add("--questions", type=int, default=16)
    add("--batch-sizes", type=int, nargs="+", default=[1, 2, 4], help="for HFLM's trial")
    add("--repeats", type=int, default=3)
    add("--budget", type=float, default=30, help="seconds of repeats for each cell")
    add("--quick", action="store_true", help="small sizes, once: only to see that it runs")
    arguments = parser.parse_args(argv)
    if arguments.quick:
        arguments.questions, arguments.batch_sizes, arguments.repeats = 2, [1], 1
    logging.getLogger("lm_eval").setLevel(logging.ERROR)

    folder = str(model_folder(arguments.model))
    dtype, peer = fastest_peer(folder)
    models = {"inproc": InprocLM(folder, device="cpu", dtype="bfloat16"), "HFLM": peer}
    results, notes, logprobs = Results(models), [], {}

    def run(column: str, kind: str, repeat: int) -> Figures:
        rate, found = evaluate(models[column], kind, arguments.questions, f"{kind} {repeat}")
        logprobs.setdefault((column, kind), found)
        return {f"{kind} (questions/s)": rate}

    evaluate(models["inproc"], TASKS[0], 1, "warm-up")
    for kind in arguments.tasks:
        size = peer.batch_size_per_gpu = best_batch_size(peer, kind, arguments.batch_sizes)
        runs = {column: functools.partial(run, column, kind) for column in models}
        results.interleave(runs, arguments.repeats, arguments.budget)
        pairs = zip(*(logprobs[column, kind] for column in models), strict=True)
        gap = max(abs(ours - theirs) for ours, theirs in pairs)
        notes.append(f"- {kind}: HFLM's batch size is {size}; logprobs differ by up to {gap:.2g}")
    print(f"\nModel: {arguments.model}. HFLM runs in {dtype}.\n\n{results.markdown()}\n")
    print("\n".join(notes))
    shared = [row for row in results.rows if not row.startswith("nothing shared")]
    gains = [results.median(row, "inproc") / results.median(row, "HFLM") for row in shared]
    print(f"\nThe target is {TARGET}x, where prompts share their examples or their question.")
    return int(min(gains, default=TARGET) < TARGET and not arguments.quick)


if __name__ == "__main__":
    sys.exit(main())
