"""`dynamic_rnn` and `bidirectional_dynamic_rnn` on the fused recurrence."""

from typing import Any, Optional, Tuple

from tfsafeops._cells.masks import streams_given_back
from tfsafeops._layers import checks
from tfsafeops._layers.base import steps_and_batch
from tfsafeops._layers.cell_runs import CellRun, cells_in, obstacle
from tfsafeops._tf import callers, stock_cells, tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.functional import stock_dynamic_rnn
from tfsafeops.errors import FallbackWarning, InvalidArgumentError


@without_autograph
def dynamic_rnn(
    cell: Any,
    inputs: Any,
    sequence_length: Any = None,
    initial_state: Any = None,
    dtype: Any = None,
    parallel_iterations: Optional[int] = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Any = None,
    *,
    compiled: Optional[bool] = None,
) -> Tuple[Any, Any]:
    """`tf.nn.dynamic_rnn`, with the same arguments, variables and results, but faster.

    It takes TensorFlow's LSTM and GRU cells, stacks of them, and the dropout, residual and device
    wrappers around them. Any other cell takes the stock loop, with a `FallbackWarning`; only
    there do `parallel_iterations` and `swap_memory` matter. `compiled` is as in `lstm_layer`.
    """
    compiled = checks.checked_compiled(compiled)
    reason = obstacle(cell)
    if reason is None and getattr(getattr(inputs, "dtype", None), "is_complex", False):
        reason = "the inputs are complex"
    if reason is not None:
        callers.warn(
            f"tso.dynamic_rnn takes TensorFlow's own, slower loop, because {reason}.",
            FallbackWarning,
        )
        options = (dtype, parallel_iterations, swap_memory, time_major, scope)
        return stock_dynamic_rnn(cell, inputs, sequence_length, initial_state, *options)

    with tf.variable_scope(scope or "rnn"):
        inputs, time_major = _checked_inputs(inputs, dtype), bool(time_major)
        steps, batch = steps_and_batch(inputs, time_major)
        if initial_state is None and not dtype:
            raise InvalidArgumentError("If there is no initial_state, you must give a dtype.")
        if initial_state is None:
            initial_state = cell.get_initial_state(
                inputs=None, batch_size=batch, dtype=inputs.dtype
            )
        state = _checked_state(cell, initial_state, inputs, time_major)
        _make_variables(cell, int(inputs.shape[2]), inputs.dtype)
        present = None
        if sequence_length is not None:
            present = tf.sequence_mask(_checked_lengths(sequence_length, batch), steps)
            present = tf.transpose(present, [1, 0]) if time_major else present
        run = CellRun(steps, batch, present, time_major, compiled)
        outputs, state = run.over(cell, inputs, state, [None] * len(state))
        return outputs, stock_cells.packed_state(cell, state)


@without_autograph
def bidirectional_dynamic_rnn(
    cell_fw: Any,
    cell_bw: Any,
    inputs: Any,
    sequence_length: Any = None,
    initial_state_fw: Any = None,
    initial_state_bw: Any = None,
    dtype: Any = None,
    parallel_iterations: Optional[int] = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Any = None,
    *,
    compiled: Optional[bool] = None,
) -> Tuple[Any, Any]:
    """`tf.nn.bidirectional_dynamic_rnn`, with `tso.dynamic_rnn` for each direction."""
    time_axis = 0 if time_major else 1

    def turned(sequence: Any) -> tf.Tensor:
        if sequence_length is None:
            return tf.reverse(sequence, [time_axis])
        return tf.reverse_sequence(sequence, sequence_length, time_axis, 1 - time_axis)

    def run(name: str, cell: Any, sequences: Any, state: Any) -> Tuple[Any, Any]:
        options = (dtype, parallel_iterations, swap_memory, time_major)
        with tf.variable_scope(name) as own:
            return dynamic_rnn(
                cell, sequences, sequence_length, state, *options, own, compiled=compiled
            )

    with tf.variable_scope(scope or "bidirectional_rnn"):
        output_fw, state_fw = run("fw", cell_fw, inputs, initial_state_fw)
        backward = tf.nest.map_structure(turned, inputs)
        output_bw, state_bw = run("bw", cell_bw, backward, initial_state_bw)
        return (output_fw, tf.nest.map_structure(turned, output_bw)), (state_fw, state_bw)


def _make_variables(cell: Any, features: int, dtype: tf.DType) -> None:
    """Let the cell take a step that nothing reads, so that it makes and names them as ever."""
    if not all(each.built for each in cells_in(cell) if not hasattr(each, "cell")):
        with streams_given_back():
            zeros = [tf.zeros([1, width], dtype) for width in stock_cells.state_widths(cell)]
            cell(tf.zeros([1, features], dtype), stock_cells.packed_state(cell, zeros))


def _checked_inputs(inputs: Any, dtype: Any) -> tf.Tensor:
    tensor = None if tf.nest.is_nested(inputs) else tf.convert_to_tensor(inputs)
    if tensor is None or tensor.shape.rank != 3 or tensor.shape.as_list()[2] is None:
        found = "are nested" if tensor is None else f"have the shape {tensor.shape}"
        raise InvalidArgumentError(
            f"The inputs {found}. Pass one tensor of [batch, time, features], or of [time, batch, "
            "features] with time_major=True, whose number of features is known."
        )
    if not tensor.dtype.is_floating or (dtype and tf.as_dtype(dtype).base_dtype != tensor.dtype):
        raise InvalidArgumentError(
            f"The inputs are {tensor.dtype.name}, and dtype={dtype!r}. Embed the inputs, or cast "
            "them to the floating-point type of the cell."
        )
    return tensor


def _checked_state(cell: Any, state: Any, inputs: tf.Tensor, time_major: bool) -> Any:
    parts = [tf.convert_to_tensor(each, inputs.dtype) for each in tf.nest.flatten(state)]
    batch = inputs.shape.as_list()[int(time_major)]
    if not checks.fit([each.shape for each in parts], batch, stock_cells.state_widths(cell)):
        raise InvalidArgumentError(
            f"initial_state has the shapes {', '.join(str(each.shape) for each in parts)}, but "
            f"the cell's state_size is {cell.state_size}, and the batch size {batch}. Pass a "
            "state like cell.zero_state(batch_size, dtype)."
        )
    return parts


def _checked_lengths(sequence_length: Any, batch: Any) -> tf.Tensor:
    lengths = tf.cast(sequence_length, tf.int32)
    if not lengths.shape.is_compatible_with([None if tf.is_tensor(batch) else batch]):
        raise InvalidArgumentError(
            f"sequence_length has the shape {lengths.shape}. Pass a vector with one length for "
            "each sequence of the batch."
        )
    return tf.ensure_shape(lengths, [None]) if lengths.shape.rank is None else lengths
