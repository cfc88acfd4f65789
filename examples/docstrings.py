"""A small set of labelled texts that needs no download: which package does a docstring come from?

The docstrings are those of Python's standard library, by the Python Software Foundation and its
contributors, under the PSF License. They are read from the Python that runs this.
"""

import ast
import random
import sysconfig
from pathlib import Path
from typing import List, Tuple

PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest", "xml")

Labelled = Tuple[List[str], List[int]]


def load() -> Tuple[Labelled, Labelled]:
    """Return four fifths of the texts for training, and the others for testing."""
    labels = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in (
                ast.walk(ast.parse(path.read_bytes())) if path.parent.name[:4] != "test" else ()
            ):
                if isinstance(node, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
                    words = (ast.get_docstring(node) or "").split()
                    if len(words) >= 5:
                        labels[" ".join(words)] = label
    texts = sorted(labels)
    random.Random(0).shuffle(texts)
    train, test = texts[len(texts) // 5 :], texts[: len(texts) // 5]
    return (train, [labels[each] for each in train]), (test, [labels[each] for each in test])
