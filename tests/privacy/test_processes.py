"""Private training that is killed and resumed, and that is spread over devices and processes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import tensorflow

import tfsafeops as tso
from tests.cli.launch import ROOT
from tests.privacy.test_fit import fit, linear
from tests.support import needs_tf2
from tfsafeops._tf.tracing import adds_up_replicas

pytestmark = [needs_tf2, pytest.mark.slow, pytest.mark.eager]
needs_replicas = pytest.mark.skipif(
    not adds_up_replicas(tensorflow.keras.optimizers.SGD), reason="refused for this Keras"
)


def outputs_of(program, folder, *environments):
    """Return the exit status and the output of a process for each of `environments`."""
    command = [sys.executable, "-m", "tests.privacy.processes", program, str(folder)]
    with contextlib.ExitStack() as stack:
        started = []
        for extra in environments or [{}]:
            options = {"cwd": ROOT, "env": {**os.environ, **extra}, "stdout": subprocess.PIPE}
            started.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(started[-1].kill)
        outputs = [each.communicate(timeout=300)[0] for each in started]
        return [(each.returncode, output) for each, output in zip(started, outputs)]


def test_a_killed_run_resumes_from_its_backup_and_its_ledger(tmp_path):
    ((status, _),) = outputs_of("killed", tmp_path)
    assert status == -signal.SIGKILL and tso.Ledger(tmp_path / "ledger.json").steps == 10
    ((status, output),) = outputs_of("killed", tmp_path)
    assert status == 0 and json.loads(output.splitlines()[-1]) == [[2, 3], 16]
    ledger = tso.Ledger(tmp_path / "ledger.json")
    assert ledger.steps == 18 and 2.97 < ledger.epsilon(1e-5) <= 3


def test_a_backup_needs_a_ledger_that_outlives_it(tmp_path):
    backup = tensorflow.keras.callbacks.BackupAndRestore(str(tmp_path))
    for ledger in None, tso.Ledger(), tso.Ledger(tmp_path / "ledger.json"):
        with pytest.raises(tso.InvalidArgumentError, match="outside backup_dir"):
            fit(linear(), ledger=ledger, callbacks=[backup])


@needs_replicas
def test_two_devices(tmp_path):
    assert outputs_of("mirrored", tmp_path)[0][0] == 0


@needs_replicas
def test_two_workers_share_the_noise_and_one_ledger(tmp_path):
    with socket.socket() as one, socket.socket() as other:
        for each in one, other:
            each.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other)]}
    configs = ({"cluster": cluster, "task": {"type": "worker", "index": i}} for i in (0, 1))
    first, second = outputs_of("worker", tmp_path, *({"TF_CONFIG": json.dumps(c)} for c in configs))
    assert first == second and first[0] == 0
    assert tso.Ledger(tmp_path / "ledger.json").steps == 4
