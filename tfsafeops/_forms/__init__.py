"""Forms: compact ways to hold every example's gradient of one tensor, and their reductions."""
