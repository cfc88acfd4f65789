"""Show the races in stock loops, whichever way a run of them happens to go."""

import collections

import pytest
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.grappler import cluster, item, tf_optimizer

from tests.support import run, session

_DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"


def temporaries_in_loops(fetches, config=None):
    """Name the temporary variables that loops would get, were the device short of memory.

    Grappler rewrites only the sums that are alive at its simulated peak, which moves with the
    sizes. So each other sum that qualifies (three terms, a static shape) is named too. v2 loops
    and the functions that they call count, since Grappler inlines them first.
    """
    optimised = _optimised(fetches, config)
    nodes = _in_loops(optimised.graph_def.node)
    names = [node.name for node in nodes if node.op == "TemporaryVariable"]
    if schedules_sums(config or tf.ConfigProto()):
        outputs = item.Item(optimised).GetOpProperties()
        for node in filter(_is_wide_sum, nodes):
            shape = outputs[node.name][0].shape
            if not shape.unknown_rank and all(dim.size >= 0 for dim in shape.dim):
                names.append(f"{node.name}/tmp_var")
    return sorted(names)


def schedules_sums(config):
    """Whether Grappler's memory optimizer runs its scheduling pass, by memory_optimizer.cc."""
    rewrites = config.graph_options.rewrite_options
    modes = (rewrites.DEFAULT_MEM_OPT, rewrites.SCHEDULING_HEURISTICS, rewrites.HEURISTICS)
    return rewrites.memory_optimization in modes


def wide_sums_in_loops(fetches):
    """Stricter: name the optimised loops' sums of three or more terms, whatever their shapes."""
    nodes = _in_loops(_optimised(fetches, None).graph_def.node)
    return sorted(n.name for n in nodes if n.op == "TemporaryVariable" or _is_wide_sum(n))


def has_wide_sum(graph):
    """Quicker, and blind to what Grappler folds: was a sum of three terms built in a loop?"""
    definition = graph.as_graph_def()
    bodies = [node for function in definition.library.function for node in function.node_def]
    return any(map(_is_wide_sum, _in_loops(definition.node) + bodies))


def temporaries_at_run_time(fetches, feed=None, config=None):
    """Name those in the loops that a real session runs. Which get one depends on the machine."""
    return temporaries_in(partition_graphs(fetches, feed, config))


def temporaries_in(partitions):
    nodes = [node for graph in partitions for node in _in_loops(graph.node)]
    return sorted(node.name for node in nodes if node.op == "TemporaryVariable")


def assert_collides(fetch):
    """Grappler gives a loop a temporary variable, and the race for it is all that can fail.

    A real device's simulated peak moves with its processor, so this asks the virtual one.
    """
    assert temporaries_in([_optimised(fetch, None).graph_def])
    try:
        run(fetch)
    except tf.errors.AlreadyExistsError as error:
        assert "tmp_var" in error.message


def assert_iterations_share_an_array(fetches):
    """Iterations race for one gradient array, so either a second write or a second read fails."""
    with pytest.raises(tf.errors.InvalidArgumentError, match="Could not (write to|read index)"):
        run(fetches)


def partition_graphs(fetches, feed=None, config=None):
    return run_and_inspect(fetches, feed, config)[1]


def run_and_inspect(fetches, feed=None, config=None):
    """Return the fetched values, and the graph that each device ran."""
    metadata = tf.RunMetadata()
    with session(config) as opened:
        values = opened.run(fetches, feed, tf.RunOptions(output_partition_graphs=True), metadata)
    return values, metadata.partition_graphs


def _optimised(fetches, config):
    fetches = [f for f in tf.nest.flatten(fetches, expand_composites=True) if f is not None]
    meta_graph = tf.train.export_meta_graph(graph=fetches[0].graph, collection_list=["none"])
    names = [getattr(fetch, "op", fetch).name for fetch in fetches]
    meta_graph.collection_def["train_op"].node_list.value.extend(names)
    for node in meta_graph.graph_def.node:
        node.device = _DEVICE

    settings = tf.ConfigProto()
    settings.CopyFrom(config or tf.ConfigProto())
    rewrites = settings.graph_options.rewrite_options
    rewrites.loop_optimization = rewrites.OFF  # it crashes on a virtual cluster
    rewrites.min_graph_nodes = -1
    device = device_properties_pb2.NamedDevice(name=_DEVICE)
    # An ordinary processor (MHz, kB/s), but the same one on every machine.
    device.properties.MergeFrom(
        device_properties_pb2.DeviceProperties(
            type="CPU", frequency=3000, num_cores=1, bandwidth=32_000_000, memory_size=1
        )
    )
    one_byte = cluster.Cluster(devices=[device])
    optimised = tf_optimizer.OptimizeGraph(settings, meta_graph, cluster=one_byte)
    meta_graph.graph_def.CopyFrom(optimised)
    return meta_graph


def _is_wide_sum(node):
    return node.op in ("AddN", "AccumulateNV2") and node.attr["N"].i > 2


def _in_loops(nodes):
    consumers = collections.defaultdict(list)
    for node in nodes:
        for source in node.input:
            consumers[source.lstrip("^").split(":")[0]].append(node)
    depths = {node.name: 0 for node in nodes if not node.input}
    pending = list(depths)
    while pending:
        name = pending.pop()
        for node in consumers[name]:
            if node.name not in depths:
                step = node.op.endswith("Enter") - node.op.endswith("Exit")
                depths[node.name] = depths[name] + step
                pending.append(node.name)
    return [node for node in nodes if depths.get(node.name)]
