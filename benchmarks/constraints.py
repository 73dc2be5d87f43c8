"""Decode speed under a JSON schema against free decoding of as many tokens, with drafts off."""

from __future__ import annotations

import argparse
import asyncio
import functools
from typing import Any

from inproc_llm import LLM, Reply

from .inputs import model_folder
from .report import Figures, Results

_BOOK = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "year": {"type": "integer", "minimum": 1500, "maximum": 2100},
        "genre": {"enum": ["novel", "poetry", "history", "science"]},
        "in_print": {"type": "boolean"},
        "keywords": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["title", "year", "genre", "in_print", "keywords"],
    "additionalProperties": False,
}
# So many books that every reply runs to `max_tokens`.
SCHEMA = {"type": "array", "items": _BOOK, "minItems": 40}
MODES: dict[str, dict[str, Any]] = {
    "free": {"ignore_eos": True},
    "schema": {"response_format": SCHEMA},
}


async def _parsed(llm: LLM, count: int, repeat: int, **options: Any) -> list[Reply]:
    prompts = (f"List books for shelf {repeat}-{row} as JSON." for row in range(count))
    return await asyncio.gather(*(llm.chat(text, temperature=0, **options) for text in prompts))


def measure(llm: LLM, mode: str, count: int, max_tokens: int, repeat: int) -> Figures:
    """The longest time from a first token to a last, with the prompts already in the cache."""
    asyncio.run(_parsed(llm, count, repeat, max_tokens=1, **MODES[mode]))
    replies = asyncio.run(_parsed(llm, count, repeat, max_tokens=max_tokens, **MODES[mode]))
    assert all(len(reply.token_ids) == max_tokens for reply in replies)
    seconds = max(reply.timing.total - reply.timing.first_token for reply in replies)
    return {f"{count} at once (tokens/s)": count * (max_tokens - 1) / seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="360M")
    add("--requests", type=int, nargs="+", default=[1, 16], help="how many run at once")
    add("--max-tokens", type=int, default=96)
    add("--repeats", type=int, default=3)
    add("--quick", action="store_true", help="small sizes, once: only to see that it runs")
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.requests, arguments.max_tokens, arguments.repeats = [1, 3], 12, 1
    results = Results(MODES)
    with LLM(model_folder(arguments.model), dtype="bfloat16", speculate=None) as llm:
        for count in arguments.requests:
            runs = {
                mode: functools.partial(measure, llm, mode, count, arguments.max_tokens)
                for mode in MODES
            }
            results.interleave(runs, arguments.repeats)
    print(f"\nModel: {arguments.model}\n\n{results.markdown(of_first=True)}")


if __name__ == "__main__":
    main()
