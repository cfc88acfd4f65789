"""Runs the manual's code, and checks that its reference and its links are whole."""

import re
from pathlib import Path

import pytest

import tfsafeops as tso
from tests.support import KERAS_3, needs_tf2

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def programs(page):
    """Each Python block, padded so that a traceback gives its line in the page."""
    text = page.read_text("utf-8")
    blocks = re.finditer(r"^( *)```python\n(.*?)^\1```", text, re.MULTILINE | re.DOTALL)
    return [
        "\n" * text.count("\n", 0, block.start(2)) + re.sub(f"(?m)^{block[1]}", "", block[2])
        for block in blocks
    ]


def for_tensorflow_2(page):
    """A block with this import stands alone, and runs eagerly. A page's others share one graph."""
    return [program for program in programs(page) if "\nimport tensorflow as tf\n" in program]


def for_a_graph(page):
    return [program for program in programs(page) if program not in for_tensorflow_2(page)]


def having(blocks):
    """Parametrize by the pages that have such blocks. The README alone is in the quick set."""
    pages = [
        pytest.param(page, id=page.name, marks=[] if page.parent == ROOT else [pytest.mark.slow])
        for page in filter(blocks, PAGES)
    ]
    return pytest.mark.parametrize("page", pages)


@having(for_a_graph)
def test_the_graph_code_runs(page, tmp_path, monkeypatch):
    if KERAS_3 and any("rnn_cell" in program for program in for_a_graph(page)):
        pytest.skip("Keras 3 has no TensorFlow 1 cells")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for program in for_a_graph(page):
        exec(compile(program, str(page), "exec"), namespace)


@needs_tf2
@pytest.mark.eager
@having(for_tensorflow_2)
def test_the_eager_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for program in for_tensorflow_2(page):
        exec(compile(program, str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text("utf-8"))
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text("utf-8")))
    assert [name for name in tso.__all__ if name not in words] == []
