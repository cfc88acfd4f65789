"""A model for the distributed tests, and the program of each task of a local cluster."""

import json
import sys

import numpy as np
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.backprop import loops
from tests.support import weight


def batch(index):
    return np.random.RandomState(index).randint(7, size=[3, 4])


def build(ids, layer):
    """Return the gradients, then the clipped sums, of an embedding, an LSTM and a stock loop."""
    table, w = weight("table", 7, 3), weight("w", 4, 4)
    states = layer(tf.nn.embedding_lookup(table, ids))
    losses = tf.reduce_sum(tf.square(states @ w - 1), 1)
    variables = [table, w] + layer.trainable_weights
    recurred = loops.repeat(lambda h: loops.fan_out(h @ w), states, times=2)
    gradients = tso.gradients([losses, recurred], variables)
    clipped = tso.clipped_gradient_sum(losses, variables, 0.1)
    return [tf.convert_to_tensor(result) for result in gradients + clipped]


def assign_fixed_weights(session):
    random = np.random.RandomState(0)
    values = [random.uniform(-0.5, 0.5, v.shape).astype("float32") for v in tf.global_variables()]
    session.run([v.assign(value) for v, value in zip(tf.global_variables(), values)])


def work(server, cluster, task):
    setter = tf.train.replica_device_setter(
        cluster=cluster, worker_device=f"/job:worker/task:{task}"
    )
    with tf.device(setter):
        results = build(tf.placeholder_with_default(batch(task), [None, 4]), tso.lstm_layer(4))
    metadata = tf.RunMetadata()
    filters = tf.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{task}"])
    with tf.Session(server.target, config=filters) as session:
        assign_fixed_weights(session)
        values = session.run(results, None, tf.RunOptions(output_partition_graphs=True), metadata)
    nodes = [node for partition in metadata.partition_graphs for node in partition.node]
    return {
        "values": [value.tolist() for value in values],
        "ops_on_the_server": sorted({node.op for node in nodes if "/job:ps" in node.device}),
    }


def main(addresses, job, task):
    with tf.Graph().as_default():
        cluster = tf.train.ClusterSpec(json.loads(addresses))
        server = tf.train.Server(cluster, job_name=job, task_index=int(task))
        if job == "worker":
            print(json.dumps(work(server, cluster, int(task))), flush=True)
        sys.stdin.read()  # serve until the test ends or dies


if __name__ == "__main__":
    main(*sys.argv[1:])
