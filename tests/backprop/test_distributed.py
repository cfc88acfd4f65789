"""TensorFlow's distributed runtime gives the values of a single process."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.backprop import cluster
from tests.backprop.checks import assert_close, strict
from tests.backprop.placements import FIRST, SECOND

# What a server needs to hold, look up and send the weights.
SERVING_OPS = {"VariableV2", "VarHandleOp", "ReadVariableOp", "GatherV2", "ResourceGather"}
LOOKUP_GRADIENT_OPS = {"Reshape"}
PLUMBING_OPS = {"Const", "Identity", "NoOp", "_Send", "_Recv", "Shape", "VariableShape", "Cast"}
# A stock loop reads a resource variable in every iteration, so the server follows its steps.
PLUMBING_OPS |= {"Enter", "Merge", "Switch", "NextIteration", "_HostRecv"}


@pytest.fixture(scope="module")
def single_process_values():
    with tf.Graph().as_default(), tf.Session() as session:
        ids = tf.placeholder(tf.int64, [None, 4])
        results = cluster.build(ids, tso.lstm_layer(4))
        cluster.assign_fixed_weights(session)
        return [session.run(results, {ids: cluster.batch(index)}) for index in range(2)]


@pytest.fixture
def addresses():
    """Ports that stay reserved until the test ends.

    The system hands a bound port to nobody else, but lets a server that names it listen there.
    """
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(3)]
        for one in sockets:
            one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            one.bind(("127.0.0.1", 0))
        server, *workers = [f"127.0.0.1:{one.getsockname()[1]}" for one in sockets]
        yield {"ps": [server], "worker": workers}


@contextlib.contextmanager
def started(addresses, job, task):
    # gRPC would send even local traffic through a proxy.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [sys.executable, "-m", cluster.__name__, json.dumps(addresses), job, str(task)]
    root = pathlib.Path(__file__).parents[2]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=root, env=env) as process:
        watchdog = threading.Timer(240, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


@pytest.mark.slow
def test_a_parameter_server_and_two_workers(single_process_values, addresses):
    with contextlib.ExitStack() as stack:
        stack.enter_context(started(addresses, "ps", 0))
        tasks = [stack.enter_context(started(addresses, "worker", task)) for task in range(2)]
        reports = [json.loads(task.stdout.readline()) for task in tasks]
    for report, expected in zip(reports, single_process_values):
        assert_close([np.array(value) for value in report["values"]], expected)
        on_the_server = set(report["ops_on_the_server"])
        assert on_the_server & SERVING_OPS
        assert sorted(on_the_server - SERVING_OPS - LOOKUP_GRADIENT_OPS - PLUMBING_OPS) == []


@pytest.mark.slow
def test_mirrored_strategy_on_two_devices(single_process_values):
    strategy = tf.distribute.MirroredStrategy([FIRST, SECOND])
    batches = tf.constant(np.stack([cluster.batch(0), cluster.batch(1)]))

    def replica_step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return cluster.build(batches[replica], layer)

    with strategy.scope():
        layer = tso.lstm_layer(4)
        mirrored = strategy.extended.call_for_each_replica(replica_step)
    by_replica = list(zip(*map(strategy.experimental_local_results, mirrored)))
    with tf.Session(config=strict()) as session:
        session.run(tf.global_variables_initializer())
        cluster.assign_fixed_weights(session)
        values = session.run(by_replica)
    for got, expected in zip(values, single_process_values):
        assert_close(got, expected)
    assert all(result.device.endswith(SECOND) for result in by_replica[1])
