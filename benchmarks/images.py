"""Questions about one image, on SmolVLM: through the engine, and by transformers' `generate`.

Each run has a new picture, as PNG bytes, and is timed from those to the last token. transformers
gets its questions as one padded batch, in each dtype, so that the better can be quoted.
"""

from __future__ import annotations

import argparse
import io
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from inproc_llm import LLM

from .report import Figures, Results

QUESTIONS = [
    "Describe this picture.",
    "Which colours do you see?",
    "How many shapes are there?",
    "What is in the middle?",
    "Is this a photograph or a drawing? Say why.",
    "Give the picture a title.",
    "What is in the top left corner?",
    "Which shape is the largest?",
]
Ask = Callable[[bytes, list[str]], object]


def picture(seed: int) -> bytes:
    rng, image, file = random.Random(seed), Image.new("RGB", (1024, 768), "white"), io.BytesIO()
    for _ in range(8):
        x, y, size = rng.randrange(800), rng.randrange(550), rng.randrange(60, 220)
        draw = ImageDraw.Draw(image)
        shape = rng.choice([draw.ellipse, draw.rectangle])
        shape((x, y, x + size, y + size), fill=tuple(rng.randbytes(3)))
    image.save(file, "PNG")
    return file.getvalue()


def conversations(image: Any, questions: list[str]) -> list[list[dict[str, Any]]]:
    part = {"type": "image", "image": image}
    return [[{"role": "user", "content": [part, {"type": "text", "text": q}]}] for q in questions]


def inproc(arguments: argparse.Namespace) -> Ask:
    options = {"do_image_splitting": arguments.split}
    # Replies that go on past their end repeat themselves, and lookup would draft that.
    llm = LLM(arguments.model, device="cpu", speculate=None, mm_processor_kwargs=options)
    reply = {"max_tokens": arguments.tokens, "ignore_eos": True, "temperature": 0}
    return lambda png, questions: llm.sync.chat_batch(
        conversations(png, questions), progress=False, **reply
    )


def transformers(arguments: argparse.Namespace, dtype: str) -> Ask:
    model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=dtype)
    processor = AutoProcessor.from_pretrained(arguments.model, padding_side="left")

    def ask(png: bytes, questions: list[str]) -> object:
        inputs = processor.apply_chat_template(
            conversations(Image.open(io.BytesIO(png)), questions),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"do_image_splitting": arguments.split, "padding": True},
        ).to(model.dtype)
        lengths = {"min_new_tokens": arguments.tokens, "max_new_tokens": arguments.tokens}
        return processor.batch_decode(model.generate(**inputs, do_sample=False, **lengths))

    return ask


def run(ask: Ask, count: int, repeat: int) -> Figures:
    png = picture(count * 1000 + repeat)
    started = time.perf_counter()
    ask(png, QUESTIONS[:count])
    return {f"{count} question{'s' * (count > 1)} (s)": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.images", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    add("--split", action="store_true", help="cut the picture into tiles, the model's default")
    add("--dtypes", nargs="+", default=["bfloat16", "float32"], help="of transformers")
    add("--questions", type=int, nargs="+", default=[1, 8], choices=range(1, len(QUESTIONS) + 1))
    add("--tokens", type=int, default=32, help="in each reply")
    add("--repeats", type=int, default=3)
    add("--budget", type=float, default=60, help="seconds of repeats for a side and a row")
    add("--quick", action="store_true", help="only to see that it runs")
    arguments = parser.parse_args()
    if arguments.quick:
        vars(arguments).update(dtypes=["float32"], questions=[1], tokens=2, repeats=1)
    sides = {"inproc": inproc(arguments)}
    sides |= {f"transformers, {one}": transformers(arguments, one) for one in arguments.dtypes}
    for ask in () if arguments.quick else sides.values():  # This loads our tower.
        ask(picture(0), QUESTIONS[:1])
    results = Results(sides)
    for count in arguments.questions:
        runs = {name: partial(run, ask, count) for name, ask in sides.items()}
        results.interleave(runs, arguments.repeats, arguments.budget)
    print(f"\n{results.markdown()}")


if __name__ == "__main__":
    main()
