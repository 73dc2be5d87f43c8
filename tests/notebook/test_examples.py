"""Each notebook in examples/ runs from top to bottom in a real ipykernel, and shows its point."""

import contextlib
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parents[2] / "examples"
# What each one's outputs must hold. None of it hangs on a near tie between two tokens.
SHOWN = {
    "first_steps": ["choices[2]", "Redder tokens", "' Paris': -"],
    "tools_and_structured_output": ["Person(name=", "Tool call", "1742 bolts"],
    "evaluation": ["{'equal': True, 'steps run': 0}", "<Figure"],
    "speculation": ["{'off': True, 'lookup': True, 'draft model': True}", "drafts accepted"],
    "agent": ["'Rome'", "Stock(item='bolts', count=1742)", "There are 1742 bolts"],
    "grpo": ["<Figure", "'improved': True"],
    "images": ["<img ", "red circle", "It is damaged", "shape='circle'", "'images encoded': 3"],
    "router": ["'routed': ", "Rome", "stopped"],
}


def read(name):
    return nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def test_every_notebook_is_listed_valid_and_stored_without_outputs():
    assert {path.stem for path in EXAMPLES.glob("*.ipynb")} == SHOWN.keys()
    for name in SHOWN:
        nbformat.validate(read(name))
        assert outputs(read(name)) == [], name


@pytest.mark.slow
@pytest.mark.parametrize("name", SHOWN)
def test_a_notebook_runs(name, tmp_path, monkeypatch, same_text_everywhere):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook, children = read(name), []

    def note_children(**_):
        children.extend(psutil.Process(client.km.provisioner.pid).children())

    client = NotebookClient(notebook, startup_timeout=120, on_cell_executed=note_children)
    try:
        client.execute(cwd=tmp_path)
    finally:
        for child in children:  # The router, if a cell failed before the one that stops it.
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    shown = "".join(
        text
        for output in outputs(notebook)
        for kind, text in output.get("data", {}).items()
        if kind.startswith("text/")
    )
    assert [text for text in SHOWN[name] if text not in shown] == []
