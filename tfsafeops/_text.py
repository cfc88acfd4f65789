"""Turns the bytes of a user's file into text."""

from typing import Optional

import charset_normalizer

# Among all code pages, a text with few accents fits dozens, and most of them would garble it.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def as_text(data: bytes) -> Optional[str]:
    """Return None if `data` is not text."""
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS).best()
    return None if match is None else str(match)
