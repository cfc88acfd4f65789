"""The program's sessions, models and metrics, which TensorFlow lists nowhere.

Each search goes through all of Python's objects, so it is made only while a step is built.
"""

import gc
from typing import Any, Callable, Iterable, List

from tensorflow.core.protobuf import config_pb2

from tfsafeops._tf import internal, tensors, tf

_BaseSession = internal("client.session:BaseSession")


def has_any_been_run(ops: Iterable[tf.Operation]) -> bool:
    """Say whether an open session has taken one of `ops` in, and so would ignore a change to it."""
    runnable = [op for op in ops if not op.graph.building_function]
    if not runnable:
        return False
    op = min(runnable, key=lambda each: each._id)
    sessions = _instances(lambda kind: issubclass(kind, _BaseSession))
    return any(each.graph is op.graph and _knows(each, op) for each in sessions)


def holders_of(is_held: Callable[[Any], bool]) -> List[Any]:
    """Return the Keras models and the optimizers that have such an optimizer as an attribute."""

    def holds(owner: Any) -> bool:
        attributes = [each for name, each in vars(owner).items() if "opt" in name]
        return any(
            is_held(each) or is_held(getattr(each, "optimizer", None)) for each in attributes
        )

    def may_hold(kind: type) -> bool:
        return issubclass(kind, tf.train.Optimizer) or _is_of_keras(kind, "Model")

    return list(filter(holds, _instances(may_hold)))


def unsaved_metric_variables() -> List[Any]:
    """Return the totals of the Keras metrics that no layer, module or checkpoint holds."""

    def may_save(kind: type) -> bool:
        return issubclass(kind, (tf.Module, tf.train.Checkpoint)) or _is_of_keras(kind, "Layer")

    found = _instances(lambda kind: may_save(kind) or _is_of_keras(kind, "Metric"))
    metrics = {id(each): each for each in found if _is_of_keras(type(each), "Metric")}
    owners = [each for each in found if id(each) not in metrics]
    saved = {id(held) for owner in owners for held in _held_by(owner)}
    totals = [each for key in metrics.keys() - saved for each in metrics[key].variables]
    return list(map(tensors.backing_variable, totals))


def _held_by(owner: Any) -> Iterable[Any]:
    yield from getattr(owner, "metrics", None) or ()
    yield from _contents(list(vars(owner).values()), depth=4)


def _contents(value: Any, depth: int) -> Iterable[Any]:
    if not (depth and isinstance(value, (list, tuple, dict))):
        return [value]
    parts = value.values() if isinstance(value, dict) else value
    return [each for part in parts for each in _contents(part, depth - 1)]


def _instances(is_wanted: Callable[[type], bool]) -> List[Any]:
    objects = gc.get_objects()
    kinds = set(filter(is_wanted, set(map(type, objects))))
    return [each for each in objects if type(each) in kinds]


def _is_of_keras(kind: type, name: str) -> bool:
    """Asking `tf.keras` for the class would choose the Keras."""
    return any(base.__name__ == name and "keras" in base.__module__ for base in kind.__mro__)


def _knows(session: Any, op: tf.Operation) -> bool:
    """Prepare a run that cannot work. Unlike a run itself, that hands the session no new op.

    An output past the last is out of range if the session has `op`, and an invalid argument if it
    has not. The target that does not exist keeps Grappler from starting, and from logging errors.
    """
    if getattr(session, "_closed", True):
        return False
    feed = f"{op.name}:{len(op.outputs) + 1}"
    try:
        session._Callable(session, config_pb2.CallableOptions(feed=[feed], target=["no such op"]))
    except (tf.errors.InvalidArgumentError, tf.errors.FailedPreconditionError):
        return False
    except tf.errors.OpError:
        pass
    return True
