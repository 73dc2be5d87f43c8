"""The README's snippets run, and the manual's links lead somewhere."""

import ast
import asyncio
import re
from pathlib import Path

import pytest

from inproc_llm import LLM
from tests.chat.real_assets import qwen_tokenizer
from tests.thinker import ANSWER, THOUGHT_TOKENS, save_thinker
from tests.tiny import SMOL

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.slow
def test_the_readme_runs_from_top_to_bottom(tmp_path, monkeypatch, capsys, same_text_everywhere):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), flags=re.S)
    source = "\n".join(snippets).replace("Qwen/Qwen3-4B", SMOL)
    names = {"__name__": "readme"}
    asyncio.run(eval(compile(source, "README.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names))
    printed = capsys.readouterr().out
    assert "blue" in printed
    assert "\nParis\n" in printed
    assert "grpc://127.0.0.1:" in printed
    assert "tool" in [message["role"] for message in names["reply"].messages]
    assert len(names["replies"]) == 8


@pytest.mark.slow
def test_every_snippet_prints_an_answer_on_a_qwen3_that_thinks_at_length(
    tmp_path, monkeypatch, capsys, caplog
):
    monkeypatch.chdir(tmp_path)
    save_thinker(tmp_path / "model", qwen_tokenizer())
    names, printed = {"__name__": "readme"}, []
    for snippet in re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), flags=re.S):
        source = snippet.replace("Qwen/Qwen3-4B", "model")
        capsys.readouterr()
        code = compile(source, "README.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if (running := eval(code, names)) is not None:
            asyncio.run(running)
        printed.append(capsys.readouterr().out.splitlines())
    first, stream, (mood, after_tools), batch, [url] = printed
    assert first == stream == [after_tools] == batch[:1] == [ANSWER]
    assert (mood in ("happy", "angry"), batch[1], url[:17]) == (True, "Paris", "grpc://127.0.0.1:")
    assert "tool" in [message["role"] for message in names["reply"].messages]
    assert not caplog.records
    with LLM("model") as llm:
        reply = llm.sync.chat("Why is the sky blue?", logprobs=0)
    assert (reply.text, reply.usage.reasoning_tokens) == (ANSWER, THOUGHT_TOKENS)
    content = reply.to_openai()["choices"][0]["logprobs"]["content"]
    assert [entry["token"] for entry in content] == ["Blue", "."]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
