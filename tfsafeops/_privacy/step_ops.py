"""The ops of a private step. Some add clipped gradients up, and others update from the sums."""

from typing import Any, Dict, Iterable, List, NamedTuple, Optional, Sequence, Set

from tfsafeops._analysis import effects, findings
from tfsafeops._analysis.findings import Kind
from tfsafeops._backprop.gradients import gradients
from tfsafeops._graph.solver import reachable
from tfsafeops._ops.record import Trait, type_has
from tfsafeops._ops.rows import INPUT
from tfsafeops._per_example.clipping import Clipped, ClippingRule, clip_gradient
from tfsafeops._per_example.plan import Method
from tfsafeops._privacy.calls import is_trainable
from tfsafeops._privacy.copies import UnknownScale, fixed_rows, loss_of_one
from tfsafeops._privacy.examples import leaves
from tfsafeops._privacy.forward_state import ForwardState
from tfsafeops._privacy.keys import KEY_SPEC
from tfsafeops._privacy.mechanism import Mechanism
from tfsafeops._privacy.objectives import Context, ForwardPass, Objective
from tfsafeops._privacy.rekeying import rekeyed
from tfsafeops._privacy.sums import LossProof, is_time_major, prove
from tfsafeops._recurrence.compiled import compiled_in_graphs
from tfsafeops._tf import calls, living, optimizers, tensors, tf
from tfsafeops.errors import InvalidArgumentError, UnsupportedGraphError


class Controls(NamedTuple):
    """What a run that adds a part is given besides the examples."""

    weights: Any  # 1 for an example, and 0 for a copy that fills the batch
    bounds: Any
    key: Any  # of the model's own randomness

    @staticmethod
    def specs(rule: ClippingRule) -> List[tf.TensorSpec]:
        return [*(tf.TensorSpec([n], tf.float64) for n in (None, len(rule.bounds))), KEY_SPEC]


class Addition(NamedTuple):
    """`figures` has a row (loss, norm, is clipped) for each example."""

    op: tf.Operation
    figures: tf.Tensor
    holds: Optional[tf.Tensor] = None  # of one pass. If it is false, `op` has added nothing
    rows: Optional[int] = None  # a batch size that the loss turned out to fix
    is_compiled: bool = False  # whether XLA compiles some of it anew for each batch size
    if_filled: Optional[Exception] = None  # why the batch may not be filled with copies

    def results(self, logs: Dict[str, Any]) -> List[tf.Tensor]:
        return [self.figures, *([] if self.holds is None else [self.holds]), *logs.values()]


class StepOps:
    """Holds the variables and the sums, and no reference to the loss or the model."""

    def __init__(self, rule: ClippingRule, replicas: int) -> None:
        self._rule, self._replicas = rule, replicas
        self.state = ForwardState()
        self.variables: List[Any] = []
        self._is_trainable: List[bool] = []
        self._is_used: List[bool] = []
        self._own_ops: Set[tf.Operation] = set()
        self.mechanisms: List[Mechanism] = []

    def forward(self, context: Context, inputs: tuple, key: Any, with_metrics: bool) -> ForwardPass:
        objective = context.objective
        found = objective.forward(inputs, with_metrics)
        listed = list({id(each): each for each in objective.variables()}.values())
        self._is_trainable = list(map(is_trainable, listed))
        self._rule.of_variables(self._is_trainable)
        self.variables = self.variables or list(filter(is_trainable, listed))
        if not self.variables:
            raise InvalidArgumentError(
                "There are no variables to train. Build the model first, leave some layer "
                "trainable, or pass the variables as var_list."
            )
        if not isinstance(found.loss, tf.Tensor):
            raise InvalidArgumentError(
                f"The loss is a {type(found.loss).__name__}. Return one floating-point tensor: a "
                "scalar, or a vector with an entry for each example."
            )
        return found._replace(loss=rekeyed(found.loss, key, context.seed))

    def proof(self, objective: Objective, forward: ForwardPass, inputs: tuple) -> LossProof:
        """Refuse only what would train another model than its author meant."""
        arrays, metrics = leaves(inputs), objective.metric_variables()
        graph, beside = forward.loss.graph, tf.group(*forward.logs.values(), *forward.updates)
        behind = ops_behind([forward.loss.op], arrays)
        _check_no_other_data(behind)
        if graph.building_function:
            running = [op for op in graph.get_operations() if op not in self._own_ops]
        else:
            running = list(ops_behind([forward.loss.op, beside], arrays))
        if not metrics and any(map(effects.writes_of, running)):
            read = {id(tensors.outermost(t)) for op in behind for t in op.inputs}
            unsaved = living.unsaved_metric_variables()
            metrics = [each for each in unsaved if id(tensors.differentiated_as(each)) not in read]
        self.state.note(graph, running, metrics)
        is_apart = not graph.building_function and beside.control_inputs
        writes = effects.kept_from(beside, arrays, metrics) if is_apart else []
        proof = prove(forward.loss, self.variables, arrays, metrics)
        # Batch norm does both, and the advice on comparing is the one that helps.
        refusals = sorted(proof.refusals + writes, key=lambda each: each.kind is Kind.WRITES)
        if refusals:
            is_write = refusals[0].kind is Kind.WRITES
            raise LossProof(None, refusals).error(objective.advice_on_writes if is_write else "")
        if is_time_major(forward.loss, arrays, proof):
            raise InvalidArgumentError(
                "The loss is time-major: it joins the entries along axis 0 of its inputs, and "
                "keeps those along axis 1 apart. The trainer would take each step for an example. "
                "Pass the data with the examples on axis 0, and give it to the model through a "
                "tf.transpose. If they are on axis 0 already, pass a vector of their losses."
            )
        return proof

    def in_one_pass(self, proof: LossProof, controls: Controls, replica: int) -> Addition:
        clipped = proof.clipped_sums(
            self._fed(controls), weights=controls.weights, caller_reruns=True, never_empty=True
        )
        assert proof.plan is not None
        is_used = [each.method is not Method.UNCONNECTED for each in proof.plan.choices]
        added = self._added(clipped, proof.plan.ys, is_used, replica, clipped.holds)
        is_compiled = any(calls.is_compiled(op) for op, _ in proof.view.bodies)
        rows = proof.plan.ys.shape.as_list()[0] or fixed_rows(proof.view)
        return added._replace(holds=clipped.holds, rows=rows, is_compiled=is_compiled)

    def alone(
        self,
        loss: tf.Tensor,
        proof: Optional[LossProof],
        rows: Optional[int],
        usual_rows: int,
        controls: Controls,
        replica: int,
    ) -> Addition:
        """The batch holds one example, or as many copies of it as a fixed size asks for.

        That is `rows`, or what the graph shows, or `usual_rows` if only a run shows it.
        """
        copies, if_filled = tf.size(controls.weights), None
        rows = rows or (fixed_rows(proof.view) if proof else None)
        if loss.shape.num_elements() != 1:
            loss = tf.reduce_sum(loss) / tf.cast(copies, loss.dtype)
        elif proof and proof.scalar and proof.is_split:
            loss = tf.reshape(proof.plan.ys, [-1])[0]  # type: ignore[union-attr]
        elif proof and proof.scalar and (rows or usual_rows) > 1:
            try:
                loss = loss_of_one(proof.scalar, rows or usual_rows, copies)
            except UnknownScale as error:
                if_filled = error
        found = gradients(loss, self.variables)
        clipped, factors = clip_gradient(found, self._fed(controls))
        is_counted = controls.weights[0] > 0 if self._replicas > 1 else None
        is_used = [each is not None for each in found]
        added = self._added(clipped, loss, is_used, replica, is_counted, factors)
        return added._replace(rows=rows, if_filled=if_filled)

    def update(self, optimizer: Any, replica: int, *numbers: tf.Tensor) -> tf.Operation:
        """The `numbers` are the key, the deviation and the divisor."""
        noised = self.mechanisms[replica].release(*numbers)
        options = {}
        if (
            isinstance(optimizer, tf.train.Optimizer)
            and not tf.get_default_graph().building_function
        ):
            options["global_step"] = tf.train.get_global_step()
        with compiled_in_graphs():
            updates = optimizers.apply(optimizer, noised, self._used(self.variables), **options)
        return optimizers.as_op(updates)

    def _fed(self, controls: Controls) -> ClippingRule:
        rule = self._rule.with_bounds(tf.unstack(controls.bounds, len(self._rule.bounds)))
        return rule.of_variables(self._is_trainable)

    def _added(
        self,
        clipped: Clipped,
        losses: Any,
        is_used: List[bool],
        replica: int,
        condition: Any,
        factors: Optional[List[tf.Tensor]] = None,
    ) -> Addition:
        self._note_use(is_used)

        def add() -> tf.Operation:
            mechanism, sums = self.mechanisms[replica], self._used(clipped.sums)
            return (
                mechanism.add_scaled(sums, self._used(factors)) if factors else mechanism.add(sums)
            )

        columns = losses, clipped.norms, clipped.is_clipped
        figures = tf.stack([tf.reshape(tf.cast(each, tf.float64), [-1]) for each in columns], 1)
        is_certain = condition is None or tf.get_static_value(condition)
        op = add() if is_certain else tf.group(tf.cond(condition, add, tf.no_op))
        # The next replica is traced in the same graph, and the sums are no state of its model.
        self._own_ops = set(op.graph.get_operations() if replica + 1 < self._replicas else ())
        return Addition(op, figures)

    def _note_use(self, is_used: List[bool]) -> None:
        """A variable without a gradient is left as it is, as by any optimizer."""
        if not any(is_used):
            raise InvalidArgumentError(
                "The loss has no gradient by any of the variables. Pass those that it is computed "
                "from as var_list."
            )
        if not self._is_used:
            self._is_used = is_used
            self.mechanisms = [Mechanism(self._used(self.variables)) for _ in range(self._replicas)]
        for variable, now, before in zip(self.variables, is_used, self._is_used):
            if now and not before:
                raise UnsupportedGraphError(
                    f"The loss reads '{variable.name}' only for examples of some shapes, so "
                    "whether it is trained would tell of them. Use it for all examples."
                )

    def _used(self, values: Sequence[Any]) -> List[Any]:
        return [each for each, is_used in zip(values, self._is_used) if is_used]


def cause_of(proof: LossProof, rows: Optional[int]) -> str:
    """Return "", or why each example has to run alone. `rows` is the batch size, if it is fixed."""
    inner = not rows and proof.findings and fixed_rows(proof.view)
    if inner:
        return (
            f"the loss takes batches of {inner} examples only, but its inputs leave that size open."
            " Give them that static size, or take the size from tf.shape(x)[0] throughout."
        )
    if proof.findings:
        return findings.described(proof.findings)
    return "the loss takes batches of one example only." if rows == 1 else ""


def ops_behind(ops: List[tf.Operation], fed: Sequence[tf.Tensor] = ()) -> Dict[tf.Operation, Any]:
    given = set(map(id, fed))
    return reachable(
        ops, lambda op: [*(t.op for t in op.inputs if id(t) not in given), *op.control_inputs]
    )


def _check_no_other_data(ops: Iterable[tf.Operation]) -> None:
    for op in ops:
        if op.op_def.is_stateful and type_has(op.type, Trait.FED):
            raise InvalidArgumentError(
                f"The loss reads '{op.name}' ({op.type}), whose data the trainer neither samples "
                "nor protects. Pass everything that belongs to an example as data."
            )
        is_fed = op.type == INPUT and not op.graph.building_function
        if is_fed and has_open_rows(op.outputs[0]):
            raise InvalidArgumentError(
                f"The loss reads '{op.name}', which has a row for each example but is not in data. "
                "Add it there. If it is public, give it a known shape, and feed it in run()."
            )


def has_open_rows(fed: tf.Tensor) -> bool:
    return bool(fed.shape.ndims) and fed.shape[:1].num_elements() is None
