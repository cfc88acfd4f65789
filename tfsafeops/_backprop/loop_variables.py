"""The device to which a variable of a v1 loop really belongs.

The state of a `DeviceWrapper` cell is read and written on the cell's device, but the ops that
carry it round the loop were given none. A gradient that followed them would leave that device and
come back in every iteration.
"""

import weakref
from typing import MutableMapping, Optional

from tfsafeops._tf import tf

# All the ops that carry one gradient must agree, although the graph grows between the questions.
_HOMES: MutableMapping[tf.Operation, str] = weakref.WeakKeyDictionary()


def home_device(op: tf.Operation) -> str:
    """If `op` carries an unplaced loop variable that only one device uses, return that device."""
    merge = _merge_of(op)
    if merge is None or merge.device:
        return ""
    if merge not in _HOMES:
        writer = merge.inputs[1].op.inputs[0].device
        readers = {
            reader.device
            for switch in merge.outputs[0].consumers()
            if switch.type == "Switch"
            for identity in switch.outputs[1].consumers()
            for reader in identity.outputs[0].consumers()
        }
        _HOMES[merge] = writer if readers - {""} == {writer} else ""
    return _HOMES[merge]


def _merge_of(op: tf.Operation) -> Optional[tf.Operation]:
    """Follow the chain Enter, Merge, Switch, then Identity or Exit, to its Merge."""
    if op.type not in ("Enter", "Merge", "Switch", "Identity", "Exit"):
        return None
    if op.type == "Enter":
        op = next(iter(op.outputs[0].consumers()), op)
    for types in (("Identity", "Exit"), ("Switch",)):
        if op.type in types:
            op = op.inputs[0].op
    is_loop = op.type == "Merge" and op.inputs[-1].op.type == "NextIteration"
    return op if is_loop else None
