"""Quantised weights on the CPU. Files are made on first need, and kept in `.cache/`.

peer        this engine and llama.cpp's modes on the same GGUF files of SmolLM2-1.7B
speed       each format of SmolLM2-360M: its bits in memory, and one request's decoding and prefill
perplexity  each format of SmolLM2-360M, on passages of Python's language reference
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import random
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from .__main__ import Comparison
from .engines import CONTENDERS
from .engines.inproc import Inproc
from .gguf_files import gguf_path, weights_key
from .inputs import CACHE, ModelSize, model_folder
from .report import Figures, Results, hardware, markdown_table, number, progress
from .workloads import DECODE_ROW, Workloads

AT_LOAD = ("int8", "int4")
GGUF_TYPES = ("Q8_0", "Q4_K_M", "Q4_0")
# As tests/quantized.py writes them: rounded to nearest, without the calibration of a real AWQ.
SCHEMES = {"fp8": "fp8-blocks", "awq": "awq", "nf4": "nf4", "nvfp4": "nvfp4"}
FORMATS = ("bf16", *AT_LOAD, *GGUF_TYPES, *SCHEMES)
PEER_TYPES = ("Q4_K_M", "Q4_0")
_PREFILL_ROW = "prefill (tokens/s)"
_PASSAGE_TOKENS = 512


def peer(arguments: argparse.Namespace) -> Iterator[str]:
    for gguf_type in (name for name in PEER_TYPES if name in arguments.formats):
        engines = [name for name, one in CONTENDERS.items() if one.gguf_type == gguf_type]
        own = {"model": _model(arguments, "1.7B"), "engines": engines, "llama_avx2": Path()}
        with contextlib.ExitStack() as stack:
            comparison = Comparison(argparse.Namespace(**vars(arguments) | own), stack)
            for workload in arguments.workloads:
                comparison.measure(workload)
        results, notes = comparison.results, [f"- {note}" for note in comparison.notes]
        if comparison.failed or results.columns != engines:
            sys.exit("\n".join(notes))
        for row in results.rows:
            ours, *modes = (results.median(row, engine) for engine in engines)
            notes.append(f"- {row}: {ours / max(modes):.2f}x llama.cpp's best")
        yield "\n\n".join([f"{own['model']} in {gguf_type}", results.markdown(), "\n".join(notes)])


def speed(arguments: argparse.Namespace) -> Iterator[str]:
    folder = model_folder(_model(arguments, "360M"))
    engines = {name: _load(folder, name, arguments.dtype) for name in arguments.formats}
    shrink = 16 if arguments.quick else 1

    def run(name: str, workload: str, repeat: int) -> Figures:
        workloads = Workloads(engines[name], random.Random(repeat), arguments.seconds, shrink)
        return dict(getattr(workloads, workload)())

    results = Results(engines)
    for workload in ("single", "prefill"):
        runs = {name: partial(run, name, workload) for name in engines}
        results.interleave(runs, 1 if arguments.quick else arguments.repeats, arguments.budget)

    def cell(row: str, name: str) -> str:
        own, first = results.median(row, name), results.median(row, results.columns[0])
        return f"{number(own)} ({own / first:.2f}x)"

    weights, rows = ModelSize.of(folder).weights, []
    for name, engine in engines.items():
        bits = 8 * engine.weight_bytes() / weights
        rows.append([name, f"{bits:.2f}", cell(DECODE_ROW, name), cell(_PREFILL_ROW, name)])
    header = ["Format", "Bits a weight in memory", "Decoding, tokens/s", "Prefill, tokens/s"]
    yield f"{markdown_table(header, rows)}\n\n{hardware()}"


def perplexity(arguments: argparse.Namespace) -> Iterator[str]:
    from transformers import AutoTokenizer

    folder = model_folder(_model(arguments, "360M"))
    count, length = (1, 64) if arguments.quick else (16, _PASSAGE_TOKENS)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = (tokenizer.encode(text[:10_000]) for text in dict.fromkeys(topics.values()))
    passages = [ids[:length] for ids in encoded if len(ids) >= length][:count]
    scores, likeliest = {}, {}
    for name in arguments.formats:
        with _load(folder, name, arguments.dtype).llm as llm:
            replies = [llm.sync.generate(ids, max_tokens=1, prompt_logprobs=1) for ids in passages]
        entries = [entry for reply in replies for entry in reply.prompt_logprobs[1:]]
        scores[name] = math.exp(-sum(entry.logprob for entry in entries) / len(entries))
        likeliest[name] = [entry.top[0].token_id for entry in entries]
        progress(f"  perplexity: {name} {scores[name]:.3f}")
    first, rows = arguments.formats[0], []
    for name, score in scores.items():
        same = sum(a == b for a, b in zip(likeliest[name], likeliest[first], strict=True))
        change = score / scores[first] - 1
        rows.append([name, f"{score:.3f}", f"{change:+.2%}", f"{same / len(entries):.1%}"])
    header = [f"Format, in {arguments.dtype}", f"Perplexity on {len(entries):,} tokens"]
    yield markdown_table([*header, "Change", "Same likeliest token"], rows)


def _model(arguments: argparse.Namespace, usual: str) -> str:
    return str(arguments.model or ("135M" if arguments.quick else usual))


def _load(folder: Path, name: str, dtype: str) -> Inproc:
    path = folder
    if name in GGUF_TYPES:
        path = gguf_path(folder, name)
    elif name in SCHEMES:
        path = _checkpoint(folder, SCHEMES[name])
    return Inproc(str(path), dtype, quantize=name if name in AT_LOAD else None, prefix_cache=False)


def _checkpoint(folder: Path, scheme: str) -> Path:
    from safetensors.torch import load_file, save_file

    from tests.quantized import quantize_tensors

    path = CACHE / "quantized" / f"{weights_key(folder)}-{scheme}"
    if not path.exists():
        progress(f"Converting to {scheme}")
        shards = (load_file(shard) for shard in folder.glob("*.safetensors"))
        plain: dict[str, Any] = {name: x for shard in shards for name, x in shard.items()}
        stored, _, stated = quantize_tensors(plain, scheme)
        unfinished = path.with_suffix(".unfinished")
        weights = shutil.ignore_patterns("*.safetensors*", "*.bin", "onnx")
        shutil.copytree(folder, unfinished, ignore=weights, dirs_exist_ok=True)
        save_file({k: x.contiguous() for k, x in stored.items()}, unfinished / "model.safetensors")
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": stated}
        (unfinished / "config.json").write_text(json.dumps(config))
        unfinished.rename(path)
    return path


def main() -> None:
    parts = {part.__name__: part for part in (peer, speed, perplexity)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("part", choices=parts)
    add("--model", help="a hub id, a folder, or SmolLM2's 135M, 360M or 1.7B")
    add("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="the first is the base")
    workloads = ("single", "prefill", "batch")
    add("--workloads", nargs="+", choices=workloads, default=workloads, help="of peer")
    add(
        "--dtype",
        choices=("bfloat16", "float32"),
        default="bfloat16",
        help="of speed and perplexity; float32 never rounds activations to 8 bits",
    )
    add("--repeats", type=int, default=3)
    add("--budget", type=float, default=20, help="seconds of repeats for an engine on a workload")
    add("--seconds", type=float, default=4, help="a single request's decoding is cut off here")
    add("--quick", action="store_true", help="small sizes, once: only to see that it runs")
    arguments = parser.parse_args()
    if arguments.part == "peer" and set(PEER_TYPES).isdisjoint(arguments.formats):
        parser.error(f"peer runs {' and '.join(PEER_TYPES)}")
    for report in parts[arguments.part](arguments):
        print(report, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
