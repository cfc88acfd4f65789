"""Writes `golden` with stock TensorFlow 1.15.5: `python -m tests.checkpoints.make_golden`."""

import json
import pathlib

import tensorflow.compat.v1 as tf

from tests.cells.zoo import UNITS, rnn_cell, unroll
from tests.support import session

GOLDEN = pathlib.Path(__file__).parent / "golden"


def train(cell):
    outputs, _ = unroll(cell)
    return outputs, tf.train.AdamOptimizer(0.1).minimize(tf.reduce_sum(outputs**2))


def mixed_stack():
    return rnn_cell.MultiRNNCell(
        [
            rnn_cell.LSTMCell(3, use_peepholes=True, num_proj=2),
            rnn_cell.GRUCell(2),
            rnn_cell.BasicLSTMCell(2),
        ]
    )


# The names are those of tf.contrib.rnn's checkpoint_convert tool, and of TensorFlow 0.12's cells.
_NAMES_OF_1_1 = [("kernel", "weights"), ("bias", "biases")]
_NAMES_OF_0_12 = [
    ("rnn/multi_rnn_cell/cell_", "RNN/MultiRNNCell/Cell"),
    ("basic_lstm_cell", "BasicLSTMCell/Linear"),
    ("lstm_cell/kernel", "LSTMCell/W_0"),
    ("lstm_cell/bias", "LSTMCell/B"),
    ("lstm_cell/projection/kernel", "LSTMCell/W_P_0"),
    *((f"lstm_cell/w_{gate}_diag", f"LSTMCell/W_{gate.upper()}_diag") for gate in "fio"),
    ("gru_cell/gates", "GRUCell/Gates/Linear"),
    ("gru_cell/candidate", "GRUCell/Candidate/Linear"),
    ("kernel", "Matrix"),
    ("bias", "Bias"),
]


def _write(name, make_cell, renamings=(), version=tf.train.SaverDef.V2):
    def saved_name(variable):
        result = variable.op.name
        for new, old in renamings:
            result = result.replace(new, old)
        return result

    with tf.Graph().as_default():
        tf.set_random_seed(1)
        outputs, step = train(make_cell())
        named = {saved_name(variable): variable for variable in tf.global_variables()}
        saver = tf.train.Saver(named, write_version=version)
        with session() as opened:
            opened.run(step)
            saver.save(opened, str(GOLDEN / name), write_meta_graph=False, write_state=False)
            return opened.run(outputs).tolist()


if __name__ == "__main__":
    expected = {
        "tied": _write("tied", lambda: rnn_cell.MultiRNNCell([rnn_cell.LSTMCell(UNITS)] * 3)),
        "names_1_1": _write("names_1_1", mixed_stack, _NAMES_OF_1_1),
        "names_0_12": _write("names_0_12", mixed_stack, _NAMES_OF_0_12, tf.train.SaverDef.V1),
    }
    (GOLDEN / "outputs.json").write_text(json.dumps(expected) + "\n")
