"""Stream a chat reply: `python examples/chat.py [MODEL] [QUESTION]`."""

import argparse
import asyncio

from inproc_llm import LLM


async def main(model: str, question: str) -> None:
    async with LLM(model) as llm:
        stream = llm.chat_stream(question, max_tokens=512)
        async for delta in stream:
            print(delta.reasoning + delta.text, end="", flush=True)
        reply = stream.reply
        speed = reply.usage.completion_tokens / reply.timing.total
        print(f"\n\n{speed:.0f} tokens a second, on the {llm.stats().backend!r} back end.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    asyncio.run(main(**vars(parser.parse_args())))
