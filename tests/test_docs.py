"""Runs the manual's code, and checks that its reference and its links are whole."""

import contextlib
import re
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.support import KERAS_3, TF1, needs_tf2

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


@pytest.mark.eager
@having(for_a_graph)
def test_the_graph_code_runs(page, tmp_path, monkeypatch, capsys):
    if KERAS_3 and any("rnn_cell" in program for program in for_a_graph(page)):
        pytest.skip("Keras 3 has no TensorFlow 1 cells")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with contextlib.ExitStack() as graphs:

        def start_a_graph():
            graphs.enter_context(tf.Graph().as_default())

        # As for a reader, TensorFlow 2 is eager until an example says otherwise.
        monkeypatch.setattr(tf, "disable_eager_execution", start_a_graph)
        if TF1:
            start_a_graph()
        for program in for_a_graph(page):
            exec(compile(program, str(page), "exec"), namespace)
    if page.parent == ROOT:  # each stock failure must still happen beside its cure
        printed = re.findall(r"nan|True|False|\b\d[\d.]*", capsys.readouterr().out)
        assert " ".join(printed) == "nan 0.25 1. 0.25 8 1 32 8 1 2 6 True False"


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
