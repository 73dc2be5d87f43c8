"""Let a model call Python functions: python examples/tools.py [model]"""

import asyncio
import sys

from inproc_llm import LLM

STOCK = {"bolts": 1742, "nuts": 96, "washers": 0}


def count_stock(item: str) -> int:
    """Count how many of an item are in the warehouse.

    Args:
        item: The item's name, in the plural.
    """
    return STOCK[item.lower()]


async def get_weather(city: str) -> str:
    """Get the weather in a city now.

    Args:
        city: The city's name.
    """
    return f"14 degrees and foggy in {city}"


async def main(model: str) -> None:
    async with LLM(model) as llm:
        reply = await llm.run_tools(
            "How many bolts are in the warehouse?",
            [count_stock, get_weather],
            temperature=0,
            max_tokens=200,
        )
    for message in reply.messages or ():
        calls = [call["function"] for call in message.get("tool_calls", ())]
        said = message["content"] or " ".join(f"{c['name']}({c['arguments']})" for c in calls)
        print(f"{message['role']}: {said}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"))
