"""The recurrence that the LSTM and the GRU share.

`equations` holds each cell's step, once. `plain` loops over it in ordinary ops. An *engine*
(`blocked`, `stacked`, `compiled`) loops over it forward and backward where autodiff never looks,
and `fused` presents an engine as one op. `sequence` chooses among them.
"""
