"""The general method: one backward pass for each example, in a loop.

The forward pass runs once, so every example sees the same random draws, batch statistics and fed
values, and no side effect is repeated.
"""

from tfsafeops._per_example.loop.fold import fold_examples

__all__ = ["fold_examples"]
