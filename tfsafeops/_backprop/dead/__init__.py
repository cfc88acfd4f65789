"""Gradients without NaN from dead entries: those on which the result does not depend nearby.

The gradient of a dead entry is zero, but autodiff multiplies that zero by the entry's slope, which
may be infinite. `flow` lists the values between `xs` and `ys`, `hazards` finds the few ops at which
that can happen, and `guards` builds their gradients. What each op type does stands in `rules`.
"""
