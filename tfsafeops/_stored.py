"""The private classes that end up in users' pickles, which name them by this module.

So the classes may move, but this module and these names may not.
"""

from tfsafeops._audit.api import Finding
from tfsafeops._cells.dropout_wrapper import Dropout, DropoutArguments
from tfsafeops._checkpoints.restore import Restored
from tfsafeops._layers.old_files import CudnnConverter
from tfsafeops._layers.variants import VariantGRUCell, VariantLSTMCell
from tfsafeops._per_example.explanation import Blocker, Entry, Explanation

CLASSES = (
    Blocker,
    Dropout,
    Entry,
    Explanation,
    Finding,
    Restored,
    DropoutArguments,
    CudnnConverter,
    VariantGRUCell,
    VariantLSTMCell,
)
_Settings = DropoutArguments  # its name up to 0.2.0

for _class in CLASSES:
    _class.__module__ = __name__
