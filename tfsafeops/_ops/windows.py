"""The signature of an op that slides a window over a batch of images."""

from typing import Callable, Iterable, Sequence

from tfsafeops._graph.node import Node, integers
from tfsafeops._graph.signature import Signature, by_rows

WINDOW = "explicit_paddings data_format"


def by_images(
    *operands: int, shared: Iterable[int] = (), settings: Sequence[int] = ()
) -> Callable[[Node], Signature]:
    """The window's sizes and strides are attributes, or the inputs `settings`.

    Their first entries are those of the batch's axis, and XLA slides along that too.
    """
    apart = by_rows(*operands, shared=shared)

    def signature(node: Node) -> Signature:
        steps = [node.attr(name) for name in ("ksize", "ksizes", "strides", "dilations", "rates")]
        steps += [integers(node.inputs[index]) for index in settings]
        is_padded = any(node.attr("explicit_paddings", [])[:2])
        if is_padded or any(each and each[0] != 1 for each in steps):
            return apart._replace(output=(None,))
        return apart

    return signature
