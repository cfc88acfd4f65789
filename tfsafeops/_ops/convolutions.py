"""Convolutions, pools, and the other ops on batches of images."""

import functools
from typing import Any, Callable, List, Optional, Sequence, Tuple

from tfsafeops._forms import placed
from tfsafeops._forms.filters import filter_form, has_depthwise_kernels, has_few_positions
from tfsafeops._forms.form import Form
from tfsafeops._forms.patches import FilterWindow, added_into_images
from tfsafeops._graph.copying import copy_op
from tfsafeops._graph.node import Node
from tfsafeops._graph.shapes import times, widened
from tfsafeops._graph.signature import Signature, by_rows
from tfsafeops._ops import placing
from tfsafeops._ops.record import OpRecord, Rule, SharedInput, Trait, define
from tfsafeops._ops.reductions import on_trailing
from tfsafeops._ops.sample import Example, Sample
from tfsafeops._ops.windows import WINDOW, by_images
from tfsafeops._tf import VERSION, calls, devices, op_gradients, tf, xla


def _channels_first(node: Node) -> bool:
    return node.attr("data_format").startswith("NC")


def _channels(node: Node, transposed: bool) -> Tuple[Node, Optional[int]]:
    """Return the images that the filter moves over, and how many channels they have."""
    images = node if transposed else node.inputs[0]
    return images, images.static_shape[1 if _channels_first(node) else -1]


def _window(node: Node, transposed: bool, depthwise: bool) -> FilterWindow:
    """Describe the op with its channels last. A depthwise filter has a group for each channel."""
    shape: Any = node.inputs[1].static_shape
    order = _channels_last(node, len(shape))
    strides, dilations = (
        tuple(node.attr(name)[axis] for axis in order) for name in ("strides", "dilations")
    )
    groups = (_channels(node, transposed)[1] or shape[-2]) // max(shape[-2], 1)
    if depthwise:
        shape, groups = (*shape[:-2], 1, shape[-2] * shape[-1]), shape[-2]
    return FilterWindow(shape, strides, dilations, node.attr("padding"), groups)


def _channels_last(node: Node, rank: int) -> List[int]:
    return [0, *range(2, rank), 1] if _channels_first(node) else list(range(rank))


def _gradient_on_a_cpu(node: Node) -> Optional[Callable[..., Any]]:
    """Only XLA differentiates groups or leading channels there, so Keras compiles such a layer."""
    if VERSION < (2, 5) or devices.has_gpu() or xla.is_compiling():
        return None
    if any(each.dims is None for each in node.inputs) or None in node.inputs[1].static_shape:
        return None
    window, is_first = _window(node, False, False), _channels_first(node)
    plane, positions = (each.static_shape[1:-1] for each in (node.inputs[0], node))
    is_plain = not is_first and window.padding != "EXPLICIT"
    is_known = all([*node.inputs[0].static_shape[1:], *window.shape])
    if is_plain and is_known and has_few_positions(window, positions):
        return functools.partial(_gradient_by_patches, window, plane, times(positions))
    if window.groups == 1 and not (is_first and any(calls.is_compiled(b.op) for b in node.bodies)):
        return None

    def gradient(op: tf.Operation, cotangent: tf.Tensor) -> List[tf.Tensor]:
        images, weights = op.inputs

        def stock(*given: tf.Tensor) -> tf.Tensor:
            copy = copy_op(node.op, given[1:])
            return op_gradients.input_gradient(copy, 0, {0: given[0]})

        if has_depthwise_kernels(window) and is_plain:
            found = tf.raw_ops.DepthwiseConv2dNativeBackpropInput(  # which is far faster
                input_sizes=tf.shape(images),
                filter=tf.reshape(weights, [*window.shape[:2], window.groups, -1]),
                out_backprop=cotangent,
                strides=window.strides,
                padding=window.padding,
            )
        else:
            compiled = tf.function(stock, autograph=False, jit_compile=True)
            found = compiled(tf.convert_to_tensor(cotangent), images, weights)
        return [found, tf.zeros_like(weights)]

    return gradient


def _gradient_by_patches(
    window: FilterWindow,
    plane: Sequence[int],
    positions: int,
    op: tf.Operation,
    cotangent: tf.Tensor,
) -> List[tf.Tensor]:
    *_, channels, outputs = window.shape
    rows, weights = (tf.reshape(each, [-1, outputs]) for each in (cotangent, op.inputs[1]))
    taps = positions * times(window.shape[:2])
    patches = tf.reshape(tf.matmul(rows, weights, transpose_b=True), [-1, taps, channels])
    return [added_into_images(patches, plane, window), tf.zeros_like(op.inputs[1])]


def _define_convolution(
    types: str,
    example: Example,
    transposed: bool = False,
    depthwise: bool = False,
    traits: Trait = Trait.NONE,
) -> OpRecord:
    def form(shared_input: SharedInput) -> Form:
        node, window = shared_input.node, _window(shared_input.node, transposed, depthwise)
        if transposed:
            images, cotangents = shared_input.cotangent, shared_input.value(2)
        else:
            images, cotangents = shared_input.value(0), shared_input.cotangent
        if window.padding == "EXPLICIT":
            margins = node.attr("explicit_paddings")
            images = tf.pad(images, list(zip(margins[::2], margins[1::2])))
            window = window._replace(padding="VALID")
        shape, order = shared_input.operand.static_shape, _channels_last(node, len(window.shape))
        if _channels(node, transposed)[1] is None:  # see `assumes`
            images = images[:, : shape[-2]] if _channels_first(node) else images[..., : shape[-2]]
        images, cotangents = (
            shared_input.examples.stacked(
                widened(part), shared_input.unfolding, [[at] for at in order[1:]]
            )
            for part in (images, cotangents)
        )
        return placed.reshape(filter_form(images, cotangents, window), shape)

    def applies(node: Node, index: int) -> bool:
        window, images = node.inputs[1], node if transposed else node.inputs[0]
        if None in window.static_shape or images.dims is None:
            return False
        # Only some kernels of the depthwise ops heed their dilations.
        may_dilate = window.rank == 4 and not depthwise
        is_plain = may_dilate or set(node.attr("dilations")) == {1}
        is_grouped = _channels(node, transposed)[1] not in (None, window.static_shape[-2])
        return is_plain and 0 not in window.static_shape and not (is_grouped and depthwise)

    def assumes(node: Node) -> List[tf.Tensor]:
        """An unknown number of channels is taken for the filter's, so that there is one group."""
        images, channels = _channels(node, transposed)
        if channels is not None:
            return []
        channels = tf.shape(images.tensor)[1 if _channels_first(node) else -1]
        return [tf.equal(channels, node.inputs[1].static_shape[-2])]

    return define(
        types,
        by_images(2 if transposed else 0, shared=[1]),
        example,
        attributes=f"{WINDOW} dilations use_cudnn_on_gpu",
        traits=traits if transposed else traits | Trait.LAYER,
        operand_rank=None if transposed else lambda node: node.tensor.shape.ndims,
        ranks=lambda node, rank: {2 if transposed else 0: rank or 0},
        sizing=(0,) if transposed else (),
        assumes=assumes,
        gradient=(lambda node: None) if transposed or depthwise else _gradient_on_a_cpu,
        rules={1: Rule(form, applies)},
    )


def _convolving(s: Sample, op: Any) -> tf.Tensor:
    return op(s.floats(5, 4, 2), s.weight(3, 2, 2, 2), [1, 2, 2, 1], "SAME")


_PLANAR = _define_convolution(
    "Conv2D",
    lambda s, op: (
        op(s.floats(5, 4, 2), s.weight(3, 2, 2, 3), [1, 2, 1, 1], "SAME"),
        tf.nn.conv2d(s.floats(4, 4, 2), s.weight(3, 3, 2, 3), 1, [[0, 0], [2, 1], [0, 1], [0, 0]]),
    ),
    traits=Trait.ANY_ROWS,
)
_define_convolution("DepthwiseConv2dNative", _convolving, depthwise=True)
_SPATIAL = _define_convolution(
    "Conv3D", lambda s, op: op(s.floats(2, 3, 3, 2), s.weight(2, 2, 3, 2, 3), [1] * 5, "SAME")
)
_define_convolution(
    "Conv2DBackpropInput",
    lambda s, op: op(
        [s.size, 4, 4, 2], s.weight(3, 3, 2, 3), s.floats(2, 2, 3), [1, 2, 2, 1], "SAME"
    ),
    transposed=True,
)
_define_convolution(
    "DepthwiseConv2dNativeBackpropInput",
    lambda s, op: op([s.size, 3, 3, 2], s.weight(2, 2, 2, 2), s.floats(2, 2, 4), [1] * 4, "VALID"),
    transposed=True,
    depthwise=True,
)
_define_convolution(
    "Conv3DBackpropInputV2",
    lambda s, op: op(
        [s.size, 2, 4, 2, 2], s.weight(2, 2, 2, 2, 3), s.floats(1, 2, 1, 3), [1, 2, 2, 2, 1], "SAME"
    ),
    transposed=True,
)


def _define_by_image(
    types: str, attributes: str, *settings: Any, depth: int = 0, axes: Any = None, **facts: Any
) -> OpRecord:
    shape = [depth, 4, 4, 4] if depth else [4, 4, 4]
    return define(
        types,
        axes or by_images(0),
        lambda s, op: op(s.floats(*shape), *settings),
        attributes=attributes,
        **facts,
    )


_FLAT, _DEEP = [1, 2, 2, 1], [1, 2, 2, 2, 1]
# On an empty batch, oneDNN gives a convolution the wrong shape, and aborts in a pool's gradient.
NEED_AN_EXAMPLE = (
    _PLANAR,
    _SPATIAL,
    _define_by_image("AvgPool MaxPool", f"ksize {WINDOW}", _FLAT, _FLAT, "SAME"),
    _define_by_image("MaxPoolV2", WINDOW, _FLAT, _FLAT, "SAME", axes=by_images(0, settings=(1, 2))),
    _define_by_image("AvgPool3D MaxPool3D", f"ksize {WINDOW}", _DEEP, _DEEP, "SAME", depth=2),
)
_define_by_image("ExtractImagePatches", f"ksizes rates {WINDOW}", _FLAT, _FLAT, [1] * 4, "VALID")
_define_by_image("ExtractVolumePatches", f"ksizes {WINDOW}", _DEEP, _DEEP, "VALID", depth=2)
_define_by_image("DepthToSpace SpaceToDepth", "block_size data_format", 2)
_define_by_image("LRN", "depth_radius bias alpha beta")
_define_by_image(
    "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor",
    "align_corners half_pixel_centers",
    [3, 5],
    extents=(1,),
)


def _warping(s: Sample, op: Any) -> tf.Tensor:
    shifts = tf.pad(tf.cast(s.ids(2, 1), tf.float32), [[0, 0], [2, 5]]) + [1.0, 0, 0, 0, 1, 0, 0, 0]
    fill = [0.5] * op.__name__.endswith("3")
    return op(tf.stop_gradient(s.floats(3, 3, 2)), shifts, [3, 3], *fill, "BILINEAR")


def _cropping(s: Sample, op: Any) -> tf.Tensor:
    boxes = tf.stop_gradient(0.2 * tf.sin(s.floats(4))) + [0.2, 0.2, 0.8, 0.8]
    return op(s.floats(3, 3, 2), boxes, tf.range(s.size), [2, 2])


define(
    "ImageProjectiveTransform ImageProjectiveTransformV2 ImageProjectiveTransformV3",
    lambda node: by_rows(0, 1, shared=range(3, len(node.inputs))),
    _warping,
    attributes="interpolation fill_mode",
    extents=(2,),
)
define(
    "CropAndResize",
    Signature(("box", None, None, 3), {0: (0, 1, 2, 3), 1: ("box", None), 2: ("box",)}),
    _cropping,
    attributes="method extrapolation_value",
    extents=(3,),
    places=lambda node, layout, batch: placing.picked(node, [None], layout, batch, index=2),
)


def _colours(s: Sample) -> tf.Tensor:
    return tf.sigmoid(s.floats(2, 2, 3))


define("HSVToRGB RGBToHSV", on_trailing(1), lambda s, op: op(_colours(s)))
define("AdjustHue AdjustSaturation", on_trailing(1), lambda s, op: op(_colours(s), 0.3))
define("AdjustContrastv2", on_trailing(3), lambda s, op: op(_colours(s), 0.3))
