"""Get answers in a fixed shape: python examples/structured.py [model]"""

import asyncio
import sys

from pydantic import BaseModel, Field

from inproc_llm import LLM


class Person(BaseModel):
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=120)
    city: str = Field(max_length=40)


async def main(model: str) -> None:
    async with LLM(model) as llm:
        # Requests with different constraints share one batch.
        person, mood, year = await asyncio.gather(
            llm.chat(
                "Give the name, age and city as JSON: Mira is 34 and lives in Lisbon.",
                response_format=Person,
            ),
            llm.chat(
                "Is this review positive or negative? 'Broke on the first day.'",
                one_of=["positive", "negative"],
            ),
            llm.generate("The first Moon landing was in the year", regex=r" \d{4}"),
        )
    print(repr(person.parsed))
    print(mood.text)
    print(int(year.text))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"))
