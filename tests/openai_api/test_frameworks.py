"""Real agent frameworks make a streamed call and give a typed answer; older `openai`s work."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest

from tests.chat.real_assets import CACHE
from tests.openai_api.support import THOUGHT, call_text

pytestmark = pytest.mark.slow

QUESTION = "How many bolts are there?"
CALL = THOUGHT + call_text("count_stock", item="bolts")
ANSWER = '{"item": "bolts", "count": 1742}'


class Stock(pydantic.BaseModel):
    item: str
    count: int


BOLTS = Stock(item="bolts", count=1742)


def count_stock(item: str) -> str:
    """Count how many of an item are in the warehouse."""
    return {"bolts": "There are 1742."}[item]


def assert_saw_call_and_result(actor):
    first, last = actor.prompts
    assert QUESTION in first and "warehouse" in first and "1742" not in first
    assert call_text("count_stock", item="bolts") in last and "There are 1742." in last


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("kind", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai(actor, kind, native):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=actor.llm.openai_client())
    model = getattr(openai, kind)("default", provider=provider)
    agent = Agent(model, tools=[count_stock], output_type=NativeOutput(Stock) if native else Stock)
    actor.say(CALL, ANSWER if native else call_text("final_result", **dict(BOLTS)))

    async def main():
        async with agent.run_stream(QUESTION) as run:
            return await run.get_output()

    assert asyncio.run(main()) == BOLTS
    assert_saw_call_and_result(actor)
    assert "Six twos." in actor.prompts[-1]


@pytest.mark.parametrize("kind", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel"])
def test_openai_agents(actor, kind):
    import agents

    agents.set_tracing_disabled(True)
    model = getattr(agents, kind)("default", actor.llm.openai_client())
    tools = [agents.function_tool(count_stock)]
    agent = agents.Agent(name="Clerk", model=model, tools=tools, output_type=Stock)
    actor.say(CALL, ANSWER)

    async def main():
        run = agents.Runner.run_streamed(agent, QUESTION)
        return [getattr(event, "name", None) async for event in run.stream_events()], run

    names, run = asyncio.run(main())
    assert run.final_output == BOLTS and {"tool_called", "tool_output"} <= set(names)
    assert_saw_call_and_result(actor)


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(actor, responses, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    blocking, awaited = actor.llm.sync.openai_client(), actor.llm.openai_client()
    model = ChatOpenAI(
        model="default",
        api_key="unused",
        root_client=blocking,
        client=blocking.chat.completions,
        root_async_client=awaited,
        async_client=awaited.chat.completions,
        use_responses_api=responses,
    )
    actor.say(CALL, ANSWER)
    first, *others = model.bind_tools([count_stock]).stream(QUESTION)
    called = sum(others, first)
    [call] = called.tool_calls
    messages = [QUESTION, called, tool(count_stock).invoke(call)]
    assert asyncio.run(model.with_structured_output(Stock).ainvoke(messages)) == BOLTS
    assert_saw_call_and_result(actor)


@pytest.mark.parametrize("version", ["1.109.1", "2.54.0"])
def test_an_older_openai_on_httpx(version):
    if not (site := CACHE.with_name(f"openai-{version}")).exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*pip, site, f"openai=={version}"], check=True)
    paths = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    run = f"import openai, pytest; assert openai.__version__ == {version!r}; exit(pytest.main())"
    chosen = "not slow and not (bad_value or add_up or is_an_extra or adapter)"
    command = [sys.executable, "-c", run, "-q", "-k", chosen, str(Path(__file__).parent)]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": paths})
