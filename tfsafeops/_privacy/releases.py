"""What a private optimizer gives out for one call: noised gradients, or zeros while it adds up."""

import contextlib
import itertools
from typing import Any, Callable, Dict, Hashable, Iterator, List, NamedTuple, Optional, Sequence

from tfsafeops._analysis import effects
from tfsafeops._graph.shapes import working_dtype
from tfsafeops._graph.solver import leaves
from tfsafeops._privacy import keys, leaks
from tfsafeops._privacy.mechanism import Mechanism, has_noise, mark_noised
from tfsafeops._tf import contexts, randomness, tensors, tf, variables
from tfsafeops.errors import ExamplesMixError

_MARK = "_tfsafeops_release"
_DRAWS_OF_A_KEY = 2**20
_SETTING = (
    "A setting of the optimizer, such as its learning rate, is computed from the batch{}, so the "
    "update would tell of it without noise. Use a constant, a fed number or a schedule."
)


class Release(NamedTuple):
    """The mark on the gradients of one call."""

    source: "Releases"
    is_due: Optional[tf.Tensor]  # whether this call ends a logical batch; None if each does


class _Counter:
    def __init__(self) -> None:
        self._count = variables.unlisted_zeros([], tf.int64, "")

    def advanced(self) -> tf.Tensor:
        with variables.once_initialised(self._count, lambda: tf.group(self._count.assign(0))):
            return tf.convert_to_tensor(self._count.assign_add(1))


class Releases:
    def __init__(
        self, multiplier: float, expected_size: float, accumulated: int, seed: Optional[int]
    ) -> None:
        self._multiplier, self._expected_size = multiplier, expected_size
        self._accumulated, self.seed = accumulated, seed
        self._states: Dict[Hashable, Any] = {}
        self._streams = itertools.count()

    def release(self, sums: List[tf.Tensor], trained: Sequence[Any], bound: Any) -> List[tf.Tensor]:
        """One example moves `sums` by `bound` at most."""
        deviation = self._multiplier and self._multiplier * bound
        owner = tuple(id(tensors.backing_variable(each)) for each in trained)
        # The state holds the variables, so that their ids stay theirs.
        mechanism, _ = self._state(
            owner, lambda: (Mechanism(trained, in_users_graph=True), trained)
        )

        def share(sums: Optional[List[tf.Tensor]]) -> List[tf.Tensor]:
            key = self.key("noise")
            return mechanism.share(key, deviation, self._expected_size, sums)

        is_due = None
        if self._accumulated == 1:
            shares = share(sums)
        else:
            with tf.control_dependencies([mechanism.add(sums)]):
                calls = self._state((*owner, "calls"), _Counter).advanced()
            is_due = tf.equal(calls % self._accumulated, 0)
            zeros = [tf.zeros(each.shape, working_dtype(each.dtype)) for each in sums]
            shares = mark_noised(tf.cond(is_due, lambda: share(None), lambda: zeros, strict=True))
        gradients = mechanism.combined(shares)
        for each in gradients:
            setattr(each, _MARK, Release(self, is_due))
        return gradients

    def key(self, purpose: str) -> tf.Tensor:
        """Return a key that is new in each run."""
        if self.seed is None:
            return randomness.fresh_key()
        # A count, since a seeded op would start again in each new trace of a function.
        first, counter = self._state(
            (purpose,), lambda: (keys.host_key(self.seed, purpose, next(self._streams)), _Counter())
        )
        return keys.stream(tf.constant(first), 0, counter.advanced() * _DRAWS_OF_A_KEY)

    def _state(self, name: tuple, make: Callable[[], Any]) -> Any:
        # The calls in a function follow each other. Those in a session's graph may run at once.
        is_ordered = tf.executing_eagerly() or tf.get_default_graph().building_function
        with tf.init_scope():
            graph = None if tf.executing_eagerly() else tf.get_default_graph()
        key = (graph, replica_device(), *name)
        if key not in self._states or not is_ordered:
            self._states[key] = make()
        return self._states[key]


def replica_device() -> Optional[str]:
    """Return what tells the replicas of this process apart, where there are several."""
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return None
    spec = tf.DeviceSpec.from_string(tf.identity(0.0).device)
    return f"{spec.device_type}:{spec.device_index}"


def releases_behind(gradient: Any) -> Optional[List[Release]]:
    """Return the marks that `gradient` is computed from, or None if it reads data past them."""
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    sources = _sources([gradient.values, gradient.indices] if is_sparse else [gradient])
    marks = [getattr(each, _MARK) for each in sources if hasattr(each, _MARK)]
    return None if any(map(_is_data, sources)) else marks


@contextlib.contextmanager
def checking_updates(gradients: Sequence[Any]) -> Iterator[None]:
    """Raise if the updates that are built here read any fed array, as by a learning rate."""
    given = [each for each in gradients if isinstance(each, tf.Tensor)]
    graph = None if tf.executing_eagerly() else tf.get_default_graph()
    before = len(graph.get_operations()) if graph else 0
    try:
        yield
    except leaks.WrittenFromBatch:
        raise ExamplesMixError(_SETTING.format("")) from None
    if graph is None:
        return
    built = set(graph.get_operations()[before:])
    inner = [own for outer, own in tensors.captures(graph) if any(outer is t for t in given)]
    # Other replicas build their own ops meanwhile.
    writes = effects.writes_from(each.op for each in [*given, *inner] if not tensors.is_eager(each))
    read = [tensor for write in writes if write.outer in built for tensor in write.outer.inputs]
    for tensor in _sources(read):
        if not tensors.is_eager(tensor) and _is_data(tensor):
            raise ExamplesMixError(_SETTING.format(f" (from '{tensor.name}')"))


def _sources(start: Sequence[Any]) -> List[Any]:
    """Follow tensors back as far as noised gradients, data and constants."""
    known: Dict[int, Any] = {}  # TensorFlow 2 does not hash tensors

    def ids(found: Sequence[Any]) -> List[int]:
        outermost = list(map(tensors.outermost, found))
        known.update({id(each): each for each in outermost})
        return list(map(id, outermost))

    def parts(key: int) -> List[int]:
        tensor = known[key]
        if hasattr(tensor, _MARK) or _is_data(tensor) or tensors.is_eager(tensor):
            return []
        op = tensor.op
        # Only a control edge ties a constant in a v1 branch to the predicate.
        is_tied = not op.inputs and contexts.is_cond(contexts.context_of(op))
        return ids(
            [t for each in op.control_inputs for t in each.outputs] if is_tied else op.inputs
        )

    return [known[key] for key in leaves(ids(start), parts)]


def _is_data(tensor: Any) -> bool:
    if hasattr(tensor, _MARK) or has_noise(tensor):
        return False
    if not isinstance(tensor, tf.Tensor) or tensors.is_eager(tensor):
        return not (tensors.is_eager(tensor) and tensor.shape.ndims == 0)  # a setting, or a handle
    return leaks.is_from_batch(tensor) or leaks.is_fed(tensor)
