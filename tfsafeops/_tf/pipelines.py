"""What a `tf.data.Dataset` is made of, and its elements in eager mode and in a graph."""

import re
from typing import Any, Iterator, List

from tfsafeops._tf import internal, tf

Dataset = internal("data.ops.dataset_ops:DatasetV2")
INFINITE, UNKNOWN = -1, -2


def stages(dataset: Any) -> Iterator[List[str]]:
    """Yield each chain of transformations from the last to a source, such as ["Batch", "Range"]."""
    name = re.sub("^_|Dataset(V.)?$", "", type(dataset).__name__)
    if type(dataset).__name__ == "DatasetV1Adapter":
        yield from stages(dataset._dataset)
    elif not dataset._inputs():
        yield [name]
    else:
        yield from ([name, *chain] for before in dataset._inputs() for chain in stages(before))


def seeded_draws(dataset: Any) -> Iterator[str]:
    """Yield the types of the random ops that have a seed, in the functions of all stages."""
    dataset = dataset._dataset if type(dataset).__name__ == "DatasetV1Adapter" else dataset
    for function in dataset._functions():
        graph = function.function.graph.as_graph_def()
        for node in [*graph.node, *(each for f in graph.library.function for each in f.node_def)]:
            is_seeded = "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i)
            if is_seeded and "Dataset" not in node.op:
                yield node.op
    for before in dataset._inputs():
        yield from seeded_draws(before)


class Elements:
    """Reads a data set as NumPy arrays. In a graph it builds its ops at once."""

    def __init__(self, dataset: Any, measured: Any) -> None:
        """`cardinality` is that of `measured`."""
        self._dataset, self._session = dataset, None
        cardinality = tf.data.experimental.cardinality(measured)
        if tf.executing_eagerly():
            self.cardinality = int(cardinality)
            return
        iterator = tf.data.make_initializable_iterator(dataset)
        self._start, self._next = iterator.initializer, iterator.get_next()
        self._session = tf.Session(config=tf.ConfigProto(device_count={"GPU": 0}))
        self._session.run(tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS))
        self.cardinality = int(self._session.run(cardinality))

    def __iter__(self) -> Iterator[Any]:
        if self._session is None:
            for element in self._dataset:
                yield tf.nest.map_structure(lambda each: each.numpy(), element)
            return
        self._session.run(self._start)
        try:
            while True:
                yield self._session.run(self._next)
        except tf.errors.OutOfRangeError:
            return


def ragged_rank(spec: Any) -> int:
    return spec._ragged_rank
