"""Moved to `_backprop.callables`."""

from tfsafeops._backprop.callables import is_traced, traced_once, with_losses

__all__ = ["is_traced", "traced_once", "with_losses"]
