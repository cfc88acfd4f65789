"""The only package that touches TensorFlow's private APIs or knows its versions apart."""

import importlib
from typing import Any

import tensorflow.compat.v1 as tf

from tfsafeops.errors import UnsupportedTensorFlowError

__all__ = ["VERSION", "internal", "private", "tf"]

VERSION = tuple(int(part) for part in tf.__version__.split(".")[:2])


def internal(*locations: str) -> Any:
    """Return the first of `locations` that exists.

    Each is "module" or "module:attribute", relative to `tensorflow.python`.
    """
    for location in locations:
        module, _, attribute = location.partition(":")
        try:
            found = importlib.import_module(f"tensorflow.python.{module}")
            return getattr(found, attribute) if attribute else found
        except (ImportError, AttributeError):
            continue
    raise _lacks(f"tensorflow.python.{locations[0]}")


def private(owner: Any, name: str) -> Any:
    """Return a private attribute of a TensorFlow object, or say which version lacks it."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _lacks(f"{type(owner).__name__}.{name}") from None


def _lacks(what: str) -> UnsupportedTensorFlowError:
    return UnsupportedTensorFlowError(
        f"TensorFlow {tf.__version__} has no {what}, which tfsafeops needs. Install a tested "
        "version: 1.15.5 or 2.22."
    )
