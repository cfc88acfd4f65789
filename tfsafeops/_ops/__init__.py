"""What is known of each op: one record, in the file of its family.

Importing a family defines its records. An op that has none proves nothing.
"""

from tfsafeops._ops import (  # noqa: F401
    channels,
    control_flow,
    convolutions,
    elementwise,
    gradients,
    indexing,
    losses,
    products,
    reductions,
    reshapes,
    row_loop,
    scatters,
    segments,
    slices,
    sources,
    sparse,
    vouched,
)
