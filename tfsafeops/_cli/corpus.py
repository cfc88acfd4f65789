"""The demo's text, cut into passages of character ids."""

import collections
import unicodedata
from pathlib import Path
from typing import List, NamedTuple, Optional

import numpy as np

from tfsafeops._text import as_text
from tfsafeops.errors import InvalidArgumentError

STEPS = 48
MIN_PASSAGES = 8
_MAX_CHARACTERS = 2_000_000  # more than the demo has time to train on
_MAX_ALPHABET = 256


class Corpus(NamedTuple):
    """Each row of `ids` is a passage and the character after it. Rare characters share id 0."""

    source: str
    passages: List[str]
    ids: np.ndarray
    alphabet_size: int


def load_corpus(path: Optional[str]) -> Corpus:
    if path is None:
        from pydoc_data.topics import topics

        lines = "\n".join(topics.values()).splitlines()
        prose = (line for line in lines if any(map(str.isalpha, line)))  # no rules of tables
        source, text = "Python's help topics", "\n".join(prose)
    else:
        source, text = path, _read(path)
    # Passages of indentation teach nothing, and line ends differ between systems.
    text = unicodedata.normalize("NFC", " ".join(text.split())[:_MAX_CHARACTERS])
    needed = MIN_PASSAGES * STEPS + 1
    if len(text) < needed:
        fault = f"is too short, at {len(text)} characters" if text else "is empty"
        raise InvalidArgumentError(f"{source} {fault}. The demo needs {needed} characters or more.")

    common = collections.Counter(text).most_common(_MAX_ALPHABET - 1)
    alphabet = {character: index for index, (character, _) in enumerate(common, 1)}
    ids = np.array([alphabet.get(character, 0) for character in text])
    starts = np.arange(0, len(text) - STEPS, STEPS)
    passages = [text[start : start + STEPS] for start in starts]
    return Corpus(source, passages, ids[starts[:, None] + np.arange(STEPS + 1)], len(alphabet) + 1)


def _read(path: str) -> str:
    try:
        text = as_text(Path(path).read_bytes())
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}.") from error
    if text is None:
        raise InvalidArgumentError(f"{path} is not text in UTF-8, UTF-16 or Latin-1.")
    return text
