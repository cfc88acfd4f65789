"""Checks of what the recurrent layers are given."""

import numbers
from typing import Any, Dict, Mapping, Optional, Sequence

from tfsafeops._cells.masks import plain
from tfsafeops._tf import tf
from tfsafeops.errors import InvalidArgumentError


def checked_size(name: str, size: Any) -> int:
    size = tf.dimension_value(plain(size))
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
        raise InvalidArgumentError(
            f"{name}={size!r} is not a positive integer. Pass the size of the layer's output."
        )
    return int(size)


def checked_flag(name: str, flag: Any) -> bool:
    if not isinstance(flag, int) or flag not in (0, 1):
        raise InvalidArgumentError(f"{name}={flag!r} is not a flag. Pass True or False.")
    return bool(flag)


def check_implementation(implementation: Any) -> None:
    if implementation not in (0, 1, 2):
        raise InvalidArgumentError(
            f"implementation={implementation!r} is unknown. Pass 1 for a dropout mask per gate, or "
            "2 for one mask."
        )


def checked_compiled(compiled: Any) -> Optional[bool]:
    compiled = plain(compiled)
    if compiled is not None and not isinstance(compiled, bool):
        raise InvalidArgumentError(
            f"compiled={compiled!r} is unknown. Pass True to use the compiled kernel, False not "
            "to, or None to use it wherever no graph that could be exported would hold it."
        )
    return compiled


def check_sequence(
    layer: str, sequence: tf.Tensor, input_dim: int, unroll: bool, time_major: bool
) -> None:
    if not sequence.dtype.is_floating:
        raise InvalidArgumentError(
            f"Layer '{layer}' got inputs of type {sequence.dtype.name}. Embed them, or cast them "
            "to a floating-point type."
        )
    if not sequence.shape.is_compatible_with([None, None, input_dim]):
        raise InvalidArgumentError(
            f"Layer '{layer}' was built for {input_dim} features, but its inputs have the shape "
            f"{sequence.shape}. Use another layer for these inputs."
        )
    sequence.set_shape([None, None, input_dim])
    if unroll and not sequence.shape.as_list()[0 if time_major else 1]:
        raise InvalidArgumentError(
            f"Layer '{layer}' has unroll=True, but the length of its input is unknown or zero. "
            "Give the input a fixed number of steps, or pass unroll=False."
        )


def fit(shapes: Sequence[Any], batch: Optional[int], widths: Sequence[int]) -> bool:
    """Whether `shapes` can be those of a state whose parts have these widths."""
    return len(shapes) == len(widths) and all(
        tf.TensorShape(shape).is_compatible_with([batch, n]) for shape, n in zip(shapes, widths)
    )


def check_state(
    layer: str, shapes: Sequence[Any], widths: Mapping[str, int], batch: Optional[int]
) -> None:
    """Check what is known of a state's shapes. The recurrence checks the rest in each run."""
    if not fit(shapes, batch, list(widths.values())):
        raise InvalidArgumentError(
            f"Layer '{layer}' got an initial_state of the shapes {', '.join(map(str, shapes))}. "
            f"Pass [{', '.join(widths)}], each with a row for each sequence: "
            f"{' and '.join(str([batch, width]) for width in widths.values())}."
        )


def checked_padding(mask: Any, inputs: tf.Tensor) -> tf.Tensor:
    mask = tf.convert_to_tensor(mask)
    if mask.shape.rank == 3 and mask.shape[2:].is_compatible_with([1]):
        mask = tf.squeeze(mask, axis=2)
    if not mask.shape.is_compatible_with(inputs.shape[:2]):
        raise InvalidArgumentError(
            f"mask has the shape {mask.shape}, but the inputs have {inputs.shape}. Pass one flag "
            "for each step of each sequence, in the shape of the inputs' first two axes."
        )
    mask = tf.cast(mask, tf.bool)
    return tf.ensure_shape(mask, [None, None]) if mask.shape.rank is None else mask


def checked_masks(
    masks: Any,
    gates: int,
    batch: Optional[int],
    input_dim: int,
    recurrent_shape: Sequence[int],
    dtype: tf.DType,
) -> Dict[str, tf.Tensor]:
    masks = {} if masks is None else masks
    if not isinstance(masks, Mapping) or not set(masks) <= {"input", "recurrent", "weight"}:
        raise InvalidArgumentError(
            'dropout_masks must be a dict with the keys "input", "recurrent" and "weight", or some '
            "of them. Pass what layer.draw_masks(batch_size) returns."
        )
    given = {k: tf.cast(tf.convert_to_tensor(v), dtype) for k, v in masks.items() if v is not None}
    for kind, size in (("input", input_dim), ("recurrent", recurrent_shape[0])):
        if kind in given:
            given[kind] = _checked_rows(kind, given[kind], gates, batch, size)
    if "weight" in given:
        given["weight"] = _checked_weight_mask(given["weight"], recurrent_shape)
    return given


def _checked_weight_mask(mask: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    if not mask.shape.is_compatible_with(shape):
        raise InvalidArgumentError(
            f'dropout_masks["weight"] has the shape {mask.shape}. Pass one mask for the whole '
            f"batch, in the shape of the recurrent kernel: {shape}."
        )
    return mask if mask.shape.is_fully_defined() else tf.ensure_shape(mask, shape)


def _checked_rows(
    kind: str, given: tf.Tensor, gates: int, batch: Optional[int], size: int
) -> tf.Tensor:
    mask = tf.expand_dims(given, 1) if given.shape.rank == 2 else given
    if not (
        mask.shape.rank == 3
        and mask.shape.as_list()[1:] in ([1, size], [gates, size])
        and mask.shape[:1].is_compatible_with([batch])
    ):
        raise InvalidArgumentError(
            f'dropout_masks["{kind}"] has the shape {given.shape}. Pass a row for each sequence: '
            f"[{batch}, {gates}, {size}] for a mask per gate, or [{batch}, 1, {size}] for one mask."
        )
    return mask
