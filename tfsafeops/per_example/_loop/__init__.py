"""The general method: one backward pass for each example, in a loop.

The forward pass runs once, so every example sees the same random draws, batch statistics and fed
values, and no side effect is repeated.
"""

from tfsafeops.per_example._loop._fold import fold_examples

__all__ = ["fold_examples"]
