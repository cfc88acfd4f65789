"""cuDNN's published equations in NumPy, and the forms in which its weights are saved."""

import numpy as np

UNITS = 3


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Cudnn:
    """One layer in one direction, with cuDNN's gates: i, f, c, o or r, u, c."""

    def __init__(self, kind, inputs):
        gates = {"lstm": 4, "gru": 3}.get(kind, 1)
        shapes = [(UNITS, inputs), (UNITS, UNITS), (UNITS,), (UNITS,)]
        self.kind = kind
        self.w, self.r, self.bw, self.br = (
            np.random.uniform(-1, 1, (gates, *shape)).astype("float32") for shape in shapes
        )

    def __call__(self, x):
        h = c = np.zeros([len(x), UNITS])
        outputs = []
        for step in x.transpose(1, 0, 2):
            a = step @ self.w.transpose(0, 2, 1) + self.bw[:, None]
            b = h @ self.r.transpose(0, 2, 1) + self.br[:, None]
            gates = sigmoid(a + b)
            if self.kind == "lstm":
                c = gates[1] * c + gates[0] * np.tanh(a[2] + b[2])
                h = gates[3] * np.tanh(c)
            elif self.kind == "gru":
                h = gates[1] * h + (1 - gates[1]) * np.tanh(a[2] + gates[0] * b[2])
            else:
                h = np.maximum(a[0] + b[0], 0)
            outputs.append(h)
        return np.stack(outputs, 1)

    def as_contrib_saves_it(self):
        joined, bias = np.concatenate([self.w, self.r], 2), self.bw + self.br
        if self.kind == "gru":
            return {
                "cudnn_compatible_gru_cell/gates/kernel": np.vstack(joined[:2]).T,
                "cudnn_compatible_gru_cell/candidate/input_projection/kernel": self.w[2].T,
                "cudnn_compatible_gru_cell/candidate/hidden_projection/kernel": self.r[2].T,
                "cudnn_compatible_gru_cell/gates/bias": bias[:2].ravel(),
                "cudnn_compatible_gru_cell/candidate/input_projection/bias": self.bw[2],
                "cudnn_compatible_gru_cell/candidate/hidden_projection/bias": self.br[2],
            }
        name, order = "cudnn_compatible_lstm_cell", [0, 2, 1, 3]
        if self.kind != "lstm":
            name, order = "basic_rnn_cell", [0]
        return {f"{name}/kernel": np.vstack(joined[order]).T, f"{name}/bias": bias[order].ravel()}

    def as_keras_saves_it(self):
        """Keras hands cuDNN each gate's columns as they lie in memory."""
        order = [1, 0, 2] if self.kind == "gru" else [0, 1, 2, 3]
        return {
            "kernel": np.hstack([gate.reshape(-1, UNITS) for gate in self.w[order]]),
            "recurrent_kernel": np.hstack(self.r[order]),
            "bias": np.r_[self.bw[order].ravel(), self.br[order].ravel()],
        }
