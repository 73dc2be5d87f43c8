"""The time from the start of a process to the first token of a chat, next to an earlier commit's.

Each run is a new process on the CPU. A first run of each side is not counted: it leaves the files
in the page cache, and the bytecode of every module compiled.

qwen3    random weights in Qwen3-0.6B's shape, in a folder, with a tokenizer like Qwen's
smollm2  SmolLM2 by its hub id, from the local cache, so with one request to the hub
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .baseline import LAST_RELEASE, baseline_environment
from .inputs import SMOL
from .report import Figures, Results

_QWEN3_0_6B = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
}
_QWEN_TOKENS = 151_643
_QUICK = {"num_hidden_layers": 1, "hidden_size": 64}
_FIRST_TOKEN = """
import sys, time
from inproc_llm import LLM
llm = LLM(sys.argv[1], device="cpu")
llm.sync.chat("Why is the sky blue?", max_tokens=1)
now, spent = time.time(), time.process_time()
peak = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
print(now, spent, peak)
"""


def save_qwen3(folder: Path, quick: bool) -> None:
    """As Qwen publishes it: one file of weights, and a tokenizer that transformers rebuilds."""
    from safetensors.torch import load_file, save_file

    from tests.chat.real_assets import template

    from .gpu.checkpoints import new_tokenizer
    from .models import QWEN3_4B, save_random

    with tempfile.TemporaryDirectory() as scratch:
        save_random(Path(scratch), QWEN3_4B | _QWEN3_0_6B | (_QUICK if quick else {}))
        shards = map(load_file, Path(scratch).glob("*.safetensors"))
        tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_bytes(Path(scratch, "config.json").read_bytes())
    tokenizer = new_tokenizer(_QWEN_TOKENS)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = template("qwen3")
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "Qwen2Tokenizer"})
    )


def first_token(name: str, model: str, environment: dict[str, str], repeat: int) -> Figures:
    started = time.time()
    output = subprocess.check_output([sys.executable, "-c", _FIRST_TOKEN, model], env=environment)
    now, spent, peak = map(float, output.split())
    return {
        f"{name}: first token (s)": now - started,
        f"{name}: CPU time (s)": spent,
        f"{name}: peak memory (MB)": peak * 1024 / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=("qwen3", "smollm2"), default=["qwen3", "smollm2"])
    add("--size", choices=SMOL, default="360M", help="of SmolLM2")
    add("--baseline", default=LAST_RELEASE, help='the earlier commit, or "" for none')
    add("--repeats", type=int, default=5)
    add("--quick", action="store_true", help="only to see that it runs")
    arguments = parser.parse_args()

    columns: dict[str, dict[str, str]] = {"now": {}}
    if arguments.baseline:
        columns[arguments.baseline] = baseline_environment(arguments.baseline)
    results = Results(columns)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as bytecode:
        # Neither side compiles a module, however it was installed.
        shared = {"PYTHONPYCACHEPREFIX": bytecode, **os.environ, "PYTHONDONTWRITEBYTECODE": ""}
        for kind in arguments.models:
            if kind == "qwen3":
                name, model = "Qwen3-0.6B's shape", folder
                save_qwen3(Path(folder), arguments.quick)
            else:
                size = "135M" if arguments.quick else arguments.size
                name, model = f"SmolLM2-{size}", SMOL[size]
            runs = {
                column: functools.partial(first_token, name, model, shared | environment)
                for column, environment in columns.items()
            }
            for run in () if arguments.quick else runs.values():
                run(0)
            results.interleave(runs, 1 if arguments.quick else arguments.repeats)
    print(f"\n{results.markdown()}")


if __name__ == "__main__":
    main()
