"""The variables that a forward pass changes by itself, such as a counter or a generator's state.

How often the pass runs in a step depends on the batch, and must not show in them.
"""

from typing import Any, Collection, Dict, List, Sequence

from tfsafeops._analysis import effects
from tfsafeops._tf import tensors, tf, tracing


class ForwardState:
    """Each run of a step starts from the same values, so `updated` ones advance once in a step.

    A generator's state does not advance at all, since a private step draws from its own keys.
    """

    def __init__(self) -> None:
        self.updated: Dict[int, Any] = {}
        self._generators: Dict[int, Any] = {}
        self._saved: Dict[int, Any] = {}

    def note(self, graph: tf.Graph, ops: Collection[tf.Operation], metrics: Sequence[Any]) -> None:
        """Find the variables among those of `ops`, which are all that run in the forward pass."""
        local = tf.distribute.get_strategy().experimental_local_results
        skipped = {id(part) for each in metrics for part in local(each)}
        read = {id(tensors.outermost(t)) for op in ops for t in op.inputs if t.dtype == tf.resource}
        writes = [write.target for op in ops for write in effects.writes_of(op)]
        written = {id(tensors.outermost(each)) for each in writes if each is not None}
        for part in (part for each in tracing.variables_of(graph) for part in local(each)):
            handle = id(tensors.differentiated_as(part))
            if id(part) in skipped:
                continue
            if handle in written:
                self.updated[id(part)] = part
            elif handle in read and part.dtype.is_integer and part.shape in ([2], [3]):
                self._generators[id(part)] = part

    def begin_step(self) -> None:
        self._saved.clear()

    def begin_run(self, session: Any) -> None:
        self._restore(session, [key for key in self.updated if key in self._saved])
        known = {**self.updated, **self._generators}
        new = {key: each for key, each in known.items() if key not in self._saved}
        if session is None:
            self._saved.update({key: each.read_value() for key, each in new.items()})
        elif new:
            self._saved.update(session.run(new))

    def end_step(self, session: Any) -> None:
        self._restore(session, [key for key in self._generators if key in self._saved])
        self._saved.clear()

    def _restore(self, session: Any, keys: List[int]) -> None:
        for key in keys:
            variable = self.updated[key] if key in self.updated else self._generators[key]
            if session is None:
                variable.assign(self._saved[key], read_value=False)
            else:
                session.run(
                    variable.initializer, {variable.initializer.inputs[1]: self._saved[key]}
                )
