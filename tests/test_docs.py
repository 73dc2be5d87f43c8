"""The README's snippets run, and the manual's links lead somewhere."""

import ast
import asyncio
import re
from pathlib import Path

import pytest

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
    assert "grpc://127.0.0.1:" in printed
    assert "tool" in [message["role"] for message in names["reply"].messages]
    assert len(names["replies"]) == 8


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
