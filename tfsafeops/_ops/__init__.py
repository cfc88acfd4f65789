"""What is known of each op: one record, in the file of its family.

Importing a family defines its records. An op that has none proves nothing.
"""

from tfsafeops._ops import (  # noqa: F401
    control_flow,
    convolutions,
    ctc,
    elementwise,
    gradients,
    indexing,
    products,
    reductions,
    reshapes,
    row_loop,
    sampling,
    scatters,
    segments,
    slices,
    sources,
    sparse,
    vouched,
)
