"""Labelled texts that need no download: which package's docstring is a sentence from?

The docstrings are those of Python's standard library, by the Python Software Foundation and its
contributors, under the PSF License. They are read from the Python that runs this.
"""

import ast
import random
import sysconfig
from pathlib import Path
from typing import Iterator, List, Tuple

PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest", "xml")

Labelled = Tuple[List[str], List[int]]


def load() -> Tuple[Labelled, Labelled]:
    """Return the sentences of four fifths of the docstrings for training, and the rest to test."""
    labels = {
        text: label for label, package in enumerate(PACKAGES) for text in _docstrings(package)
    }
    texts = sorted(labels)
    random.Random(0).shuffle(texts)
    sentences = {
        sentence: (labels[text], position % 5 == 0)
        for position, text in enumerate(texts)
        for sentence in " ".join(text.split()).split(". ")
        if len(sentence.split()) >= 5
    }
    train, test = ([s for s in sentences if sentences[s][1] == held] for held in (False, True))
    return (train, [sentences[s][0] for s in train]), (test, [sentences[s][0] for s in test])


def _docstrings(package: str) -> Iterator[str]:
    for path in Path(sysconfig.get_path("stdlib"), package).rglob("*.py"):
        if not any(folder.name == "test" for folder in list(path.parents)[:2]):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
                    yield ast.get_docstring(node) or ""
