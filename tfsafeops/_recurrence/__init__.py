"""The recurrence that the LSTM and GRU layers and `dynamic_rnn` share.

`equations` holds each cell's step, once, and `extras` lists the operands that make its variants.
`plain` loops over it in ordinary ops. An *engine* (`blocked`, `stacked`, `compiled`) loops over it
forward and backward where autodiff never looks, and `fused` presents an engine as one op.
`sequence.run_recurrence` is the way in, and chooses among them.

A new variant touches `extras` and `equations`, and in `_kernel`, `problem.h`, `ops.cc` and
`equations.h`.
"""
