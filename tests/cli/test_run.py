import re
import signal
import subprocess
import sys

import pytest

from tests.cli.launch import ROOT, environment, python, tfsafeops
from tests.support import TF1, TF_VERSION

SELF_PORTRAIT = """
import atexit, pickle, sys
class Own: pass
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
print(sys.modules["__main__"].Own is Own, "tensorflow" in sys.modules)
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))), sys.argv[0]))
sys.exit(7)
"""

# Each of these fails under stock TensorFlow 1.15.5.
HAZARDS = """
import numpy as np
import tensorflow.compat.v1 as tf
from tests.hazards import temporaries_in_loops
from tests.support import run, under_memory_pressure, weight

def gradient_inside_map_fn():
    x, w = np.arange(20, dtype="float32").reshape(4, 5), weight("w", 5, 3)
    rows = tf.map_fn(lambda row: tf.gradients(row, w)[0], tf.matmul(x, w))
    assert np.allclose(run(rows), x[:, :, None])

def temporary_variable():
    layer = tf.keras.layers.LSTM(32, recurrent_dropout=0.3, return_sequences=True)
    x = tf.placeholder_with_default(np.ones([256, 20, 4], "float32"), [None, None, 4])
    loss = tf.reduce_mean(tf.square(layer(x, training=True)))
    total = under_memory_pressure([loss] + tf.gradients(loss, layer.trainable_weights))
    if temporaries_in_loops(total):
        raise ValueError("Iterations would race for a variable.")
    assert all(np.isfinite(run(total)) for _ in range(3))

def nested_loops():
    with tf.device("/cpu:1"):
        x = tf.Variable([[1.0], [2.0]])
        states = tf.scan(lambda h, _: h + tf.reduce_sum(tf.map_fn(lambda m: m * h, x), 0), x)
        loss = tf.reduce_sum(states)
    with tf.device("/cpu:0"):
        assert np.allclose(run(tf.gradients(loss, x)[0]), [[6], [1]])

tf.disable_v2_behavior()
for case in (gradient_inside_map_fn, temporary_variable, nested_loops):
    try:
        with tf.Graph().as_default():
            case()
        print(case.__name__, "works")
    except (ValueError, tf.errors.OpError):
        print(case.__name__, "fails")
"""


@pytest.mark.parametrize("program", [["job/train.py"], ["-m", "job.train"], ["-m", "job"], ["job"]])
def test_a_program_sees_what_it_sees_under_python(tmp_path, program):
    (tmp_path / "job").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "job" / name).write_text(SELF_PORTRAIT)
    arguments = [*program, "--help", "--", "-m", "two words"]
    plain, patched = python(*arguments, cwd=tmp_path), tfsafeops("run", *arguments, cwd=tmp_path)
    assert plain.returncode == patched.returncode == 7
    assert (patched.stdout, patched.stderr) == (plain.stdout, plain.stderr)


def test_an_exception_gives_its_traceback_and_status(tmp_path):
    (tmp_path / "train.py").write_text("\nraise ValueError('own')")
    result = tfsafeops("run", "train.py", cwd=tmp_path)
    assert result.returncode == 1
    assert 'train.py", line 2' in result.stderr and result.stderr.endswith("ValueError: own\n")


def test_ctrl_c_reaches_the_program(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import signal, time\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # background jobs ignore it
        "try:\n print(flush=True); time.sleep(60)\nfinally:\n print('saved')"
    )

    def interrupted(*start):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            [sys.executable, *start, str(script)], env=environment(), **pipes
        ) as job:
            job.stdout.readline()
            job.send_signal(signal.SIGINT)
            return job.stdout.read(), job.wait()

    output, status = interrupted("-m", "tfsafeops", "run")
    assert output == b"saved\n" and status == interrupted()[1] != 0


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([], "name a program"),
        (["-m"], "name a program"),
        (["no.py"], "no.py"),
        (["-m", "no"], "no"),
    ],
)
def test_a_missing_program_gets_one_line(arguments, cause):
    result = tfsafeops("run", *arguments)
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0 and cause in line


@pytest.mark.slow
def test_unmodified_scripts_that_crash_are_rescued(tmp_path):
    script = tmp_path / "train.py"
    # The variable takes effect only if TensorFlow is imported after the program has set it.
    script.write_text("import os; os.environ['TF_USE_LEGACY_KERAS'] = '1'" + HAZARDS)
    patched = tfsafeops("run", script)
    assert patched.stdout.split()[1::2] == ["works"] * 3, patched.stderr
    stock = python(script).stdout.split()[1::2]
    assert stock[0] == "fails" and (stock == ["fails"] * 3 or not TF1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "from tfsafeops import *; lstm_layer",
        "import tfsafeops.rnn._layer",
        "try: import keras\nexcept ImportError: pass",
    ],
    ids=["the API", "an unpickled layer", "a Keras that loads TensorFlow and may then fail"],
)
def test_the_patch_is_on_whatever_is_imported_first(tmp_path, start):
    if TF1:
        (tmp_path / "keras.py").write_text("import tensorflow; raise ImportError")
    (tmp_path / "train.py").write_text(
        f"{start}\n"
        "import tensorflow.compat.v1 as tf, tfsafeops\n"
        "assert all(hasattr(tfsafeops, name) for name in tfsafeops.__all__)\n"
        "with tf.Graph().as_default(), tf.Session() as session:\n"
        "    w = tf.constant(3.0)\n"
        "    print(session.run(tf.map_fn(lambda y: tf.gradients(y, w)[0], w * [1.0, 2.0])))\n"
    )
    result = tfsafeops("run", "train.py", cwd=tmp_path, env=environment(ROOT))
    assert result.stdout == "[1. 2.]\n" and "Traceback" not in result.stderr, result.stderr


@pytest.mark.slow
@pytest.mark.skipif(TF_VERSION < (2, 16), reason="older versions have one Keras")
def test_the_program_chooses_its_keras_after_importing_tensorflow(tmp_path):
    pytest.importorskip("tf_keras")
    (tmp_path / "train.py").write_text(
        "import copy, os, tensorflow\n"
        "os.environ['TF_USE_LEGACY_KERAS'] = '1'\n"
        "print(tensorflow.keras.layers.Layer.__module__.partition('.')[0])\n"
        "tf = tensorflow.compat.v1\n"
        "with tf.Graph().as_default():\n"
        "    stack = tf.nn.rnn_cell.MultiRNNCell([tf.nn.rnn_cell.GRUCell(2)] * 2)\n"
        "    tf.nn.dynamic_rnn(stack, tf.ones([1, 2, 2]), dtype=tf.float32)\n"
        "    print(copy.deepcopy(stack).built)\n"
    )
    result = tfsafeops("run", "train.py", cwd=tmp_path)
    assert result.stdout.split() == ["tf_keras", "False"], result.stderr
    assert "share their weights" in result.stderr


@pytest.mark.slow
def test_check_numerics_names_the_scripts_line(tmp_path):
    lines = [
        "import tensorflow.compat.v1 as tf",
        "tf.disable_eager_execution()",
        "w = tf.Variable([0.0, 1.0])",
        "loss = tf.asin(w)",
        "update = tf.train.GradientDescentOptimizer(1).minimize(loss)",
        "with tf.Session() as session: session.run(w.initializer), session.run(update)",
    ]
    (tmp_path / "train.py").write_text("\n".join(lines))
    result = tfsafeops("run", "--check-numerics", "--fast-rnn", "train.py", cwd=tmp_path)
    assert result.returncode == 1 and re.search(r"slope of Asin .*train.py:4", result.stderr)


def test_an_unknown_option_is_not_taken_for_the_program():
    result = tfsafeops("run", "--fast", "train.py")
    assert result.returncode == 2 and "--fast-rnn" in result.stderr
