"""Per-example gradients and their reductions."""
