"""`tf.map_fn` and `tf.scan`, with bodies in which `tf.gradients` works.

Stock loops read each element from a `TensorArray`, whose gradient is made to be taken once for
the whole loop. So while the body is built, its element is a slice of `elems`, which any number of
gradients can pass through. Afterwards it is connected to the array again, and the finished loop
costs what the stock one does, forward and backward.
"""

import contextlib
from typing import Any, Callable, Iterator, Optional

from tfsafeops._backprop.sums import safe_sums_in_gradients
from tfsafeops._tf import contexts, functional, loops, tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops.errors import InvalidArgumentError, UnsupportedGraphError


@without_autograph
def map_fn(
    fn: Callable[[Any], Any],
    elems: Any,
    dtype: Any = None,
    parallel_iterations: Optional[int] = None,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    name: Optional[str] = None,
    fn_output_signature: Any = None,
) -> Any:
    """Apply `fn` to each element along axis 0 of `elems`, as `tf.map_fn` does.

    In `fn`, `tf.gradients` reaches the element, `elems`, and whatever they were computed from:

        tso.map_fn(lambda row: tf.gradients(row, weights)[0], outputs)

    Raises `UnsupportedGraphError` if such a gradient would cross a v1 loop outside `fn`.
    """
    elems = _checked("map_fn", fn, elems)

    @without_autograph
    def body(element: Any) -> Any:
        with _differentiable("map_fn", element, elems) as sliced:
            return functional.as_map_fn_calls_it(fn)(sliced)

    return functional.stock_map_fn(
        body,
        elems,
        dtype if fn_output_signature is None else fn_output_signature,
        parallel_iterations=parallel_iterations,
        back_prop=back_prop,
        swap_memory=swap_memory,
        infer_shape=infer_shape,
        name=name,
    )


@without_autograph
def scan(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    reverse: bool = False,
    name: Optional[str] = None,
) -> Any:
    """Accumulate `fn(accumulator, element)` along axis 0 of `elems`, as `tf.scan` does.

    In `fn`, `tf.gradients` works as it does in `map_fn`. It differentiates one step, and does not
    follow the accumulator back into earlier steps.
    """
    elems = _checked("scan", fn, elems)

    def body(accumulator: Any, element: Any) -> Any:
        with _differentiable("scan", element, elems) as sliced:
            return fn(accumulator, sliced)

    return functional.stock_scan(
        body,
        elems,
        initializer,
        parallel_iterations,
        back_prop,
        swap_memory,
        infer_shape,
        reverse,
        name,
    )


def _checked(caller: str, fn: Any, elems: Any) -> Any:
    """Return `elems` with its variables read, so that the array and the slices share one read."""
    if not callable(fn):
        raise InvalidArgumentError(
            f"fn is {fn!r}, which cannot be called. Pass the function first: "
            f"tso.{caller}(fn, elems)."
        )
    return tf.nest.map_structure(
        lambda leaf: tf.convert_to_tensor(leaf) if isinstance(leaf, functional.Variable) else leaf,
        elems,
    )


@contextlib.contextmanager
def _differentiable(caller: str, element: Any, elems: Any) -> Iterator[Any]:
    """Yield `element` as slices of `elems`, and make it the array's reads again afterwards."""
    if tf.executing_eagerly():
        yield element
        return
    reads = tf.nest.flatten(element)
    values = [_as_slice(read, whole) for read, whole in zip(reads, tf.nest.flatten(elems))]
    graph = tf.get_default_graph()
    body = contexts.current_context(graph)
    earlier_ops = len(graph.get_operations())
    try:
        with safe_sums_in_gradients(graph), functional.variables_linked_to(graph):
            yield tf.nest.pack_sequence_as(element, values)
    except ValueError as error:
        if not loops.crosses_an_outer_loop(error):
            raise
        contexts.reset(graph, body)
        raise UnsupportedGraphError(
            f"A gradient in the body of tso.{caller} passes through a loop that ran before it, "
            "such as an RNN's, and TensorFlow can run such a loop backward only once. Call "
            "tso.per_example_gradients(ys, xs) on the whole batch instead."
        ) from error
    has_gradient = any("gradients" in op.name for op in graph.get_operations()[earlier_ops:])
    for read, value in zip(reads, values):
        if value is not read:
            contexts.replace_input(value.op, 0, _shielded(read) if has_gradient else read)


def _shielded(read: tf.Tensor) -> tf.Tensor:
    """Return `read` through an op whose gradient is a new tensor, named after that op.

    A `TensorArray` files a gradient under the last "gradients" scope in its name. The gradient of
    the body's own gradient has two such scopes, so it would be filed apart, and silently lost.
    """
    return tf.reshape(read, tf.shape(read))


def _as_slice(read: Any, whole: Any) -> Any:
    index = functional.index_read(read)
    if index is None or not isinstance(whole, tf.Tensor):
        return read
    if not (whole.dtype.is_floating or whole.dtype.is_complex):
        return read
    value = tf.identity(whole[index], name="element")
    value.set_shape(read.shape)
    return value
