"""What a `tf.data.Dataset` is made of, and its elements in eager mode and in a graph."""

import re
from typing import Any, Dict, Iterator, List

from tfsafeops._tf import internal, tf

Dataset = internal("data.ops.dataset_ops:DatasetV2")
INFINITE, UNKNOWN = -1, -2
_MAKE_DATASETS = ("FlatMap", "Interleave", "ParallelInterleave")
Nodes = Dict[str, tf.NodeDef]  # those of one function, by name


def stages(dataset: Any) -> Iterator[List[str]]:
    """Yield each chain of transformations from the last to a source, such as ["Batch", "Range"].

    Those that a `flat_map` or an `interleave` makes come ahead of it.
    """
    dataset = _unwrapped(dataset)
    own = [_stage_name(type(dataset).__name__)]
    if own[0] in _MAKE_DATASETS:
        types = [node.op for nodes in _own_functions(dataset) for node in nodes.values()]
        inner = [_stage_name(each) for each in reversed(types) if "Dataset" in each]
        own = [each for each in inner if each != "Take"] + own  # that does not end the whole
    chains = [chain for before in dataset._inputs() for chain in stages(before)]
    yield from ([*own, *chain] for chain in chains or [[]])


def functions(dataset: Any) -> Iterator[Nodes]:
    """Yield the functions of all stages, and those that they call."""
    yield from _own_functions(_unwrapped(dataset))
    for before in _unwrapped(dataset)._inputs():
        yield from functions(before)


def _own_functions(dataset: Any) -> Iterator[Nodes]:
    for function in dataset._functions():
        graph = function.function.graph.as_graph_def()
        for nodes in [*(each.node_def for each in graph.library.function), graph.node]:
            yield {node.name: node for node in nodes}


def _unwrapped(dataset: Any) -> Any:
    return _unwrapped(dataset._dataset) if type(dataset).__name__ == "DatasetV1Adapter" else dataset


def _stage_name(kind: str) -> str:
    return re.sub("^_|^Experimental|Dataset(V.)?$", "", kind)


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
