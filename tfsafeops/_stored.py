"""The private classes that end up in users' pickles, which name them by this module.

So the classes may move, but this module and these names may not.
"""

from tfsafeops._audit.api import Finding
from tfsafeops._cells.dropout_wrapper import Dropout, _Settings
from tfsafeops._checkpoints.restore import Restored
from tfsafeops._per_example.explanation import Blocker, Entry, Explanation

CLASSES = (Blocker, Dropout, Entry, Explanation, Finding, Restored, _Settings)

for _class in CLASSES:
    _class.__module__ = __name__
