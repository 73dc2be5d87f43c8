"""The rollouts of TRL's `GRPOTrainer`: through the engine, and by the trainer's own generation.

Both sides run the trainer's own `_generate`, on one model with one batch of prompts. The weights
change before each run, as after a step, so the engine's time includes copying them.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from inproc_llm import LLM
from inproc_llm.integrations.trl import rollout_func

from .inputs import model_folder
from .report import Results

_QUESTIONS = [
    "A train covers 180 km in 2.5 hours. Explain how to find its average speed.",
    "Describe how a bicycle's gears work.",
    "Write a short story about a lighthouse keeper.",
    "Why does bread rise? Answer step by step.",
]


def make_trainer(arguments: argparse.Namespace, output_folder: str) -> GRPOTrainer:
    folder, on_cpu = model_folder(arguments.model), not torch.cuda.is_available()
    config = GRPOConfig(
        output_folder,
        use_cpu=on_cpu,
        bf16=False,
        report_to="none",
        per_device_train_batch_size=len(_QUESTIONS) * arguments.generations,
        num_generations=arguments.generations,
        max_completion_length=arguments.tokens,
        # The default pads each prompt to 128 tokens, which pays only on a GPU.
        pad_to_multiple_of=None if on_cpu else "auto",
    )
    lora = LoraConfig(r=arguments.rank, target_modules="all-linear") if arguments.rank else None
    return GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(folder, dtype=arguments.dtype),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=config,
        train_dataset=Dataset.from_dict(
            {"prompt": [[{"role": "user", "content": question}] for question in _QUESTIONS]}
        ),
        processing_class=AutoTokenizer.from_pretrained(folder, padding_side="left"),
        peft_config=lora,
    )


def run(trainer: GRPOTrainer, rollouts: Any, _repeat: int) -> dict[str, float]:
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.data += 1e-4 * torch.randn_like(parameter)
    trainer.rollout_func = rollouts
    prompts = [
        row["prompt"] for row in trainer.train_dataset for _ in range(trainer.num_generations)
    ]
    started = time.perf_counter()
    completion_ids = trainer._generate(prompts)[1]
    seconds = time.perf_counter() - started
    return {"rollouts (tokens/s)": sum(map(len, completion_ids)) / seconds}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rollouts", description=__doc__)
    add = parser.add_argument
    add("--model", default="135M")
    add("--dtype", default="float32")
    add("--rank", type=int, default=16, help="of a LoRA on all linear layers; 0 trains everything")
    add("--generations", type=int, default=8, help=f"for each of {len(_QUESTIONS)} prompts")
    add("--tokens", type=int, default=128, help="the most in a completion")
    add("--repeats", type=int, default=3)
    add("--quick", action="store_true", help="only to see that it runs")
    arguments = parser.parse_args()
    if arguments.quick:
        vars(arguments).update(generations=2, tokens=3, repeats=1)
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    with (
        tempfile.TemporaryDirectory() as output_folder,
        LLM(model_folder(arguments.model), dtype=arguments.dtype) as llm,
    ):
        trainer = make_trainer(arguments, output_folder)
        trainer.model.train()
        runs = {
            "inproc": partial(run, trainer, rollout_func(llm)),
            "TRL": partial(run, trainer, None),
        }
        if not arguments.quick:  # A first run pays for what a training run pays only once.
            Results(runs).interleave(runs, 1)
        results = Results(runs)
        results.interleave(runs, arguments.repeats)
    print(f"\n{results.markdown()}")


if __name__ == "__main__":
    main()
