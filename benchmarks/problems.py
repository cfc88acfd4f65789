"""Seeded weights and data in NumPy alone, so that every framework gets the same problem."""

from typing import Dict, List, NamedTuple, Tuple

import numpy as np

CLASSES = 10
HEADS = 4
CLIP_NORM = 0.1
NOISE_MULTIPLIER = 1.1
LEARNING_RATE = 0.01
EPOCH_STEPS = 16
NORM_EPSILON = 1e-5
# Where a flattened result is read, modulo its size, to compare it without copying all of it.
SAMPLED = np.random.RandomState(0).randint(2**62, size=1024, dtype=np.int64)

Weights = Dict[str, np.ndarray]


class Problem(NamedTuple):
    weights: Weights
    inputs: np.ndarray
    labels: np.ndarray


def sample(array: np.ndarray) -> np.ndarray:
    return np.ravel(array)[SAMPLED % np.size(array)]


def epoch(problem: Problem) -> List[np.ndarray]:
    """Inputs and labels for an epoch of batches that are as large as the problem's."""
    return [np.concatenate([array] * EPOCH_STEPS) for array in problem[1:]]


class _Draws:
    def __init__(self, seed: int = 0) -> None:
        self._random = np.random.RandomState(seed)

    def floats(self, *shape: int, bound: float = 1.0) -> np.ndarray:
        return self._random.uniform(-bound, bound, shape).astype(np.float32)

    def ids(self, count: int, *shape: int) -> np.ndarray:
        # TensorFlow keeps int32 tensors in host memory.
        return self._random.randint(count, size=shape, dtype=np.int64)

    def layer(self, name: str, *shape: int) -> Weights:
        bound = np.prod(shape[:-1]) ** -0.5
        kernel, bias = self.floats(*shape, bound=bound), self.floats(shape[-1], bound=bound)
        return {f"{name}.kernel": kernel, f"{name}.bias": bias}

    def keras_lstm(self, features: int, units: int) -> Weights:
        """The gates are in Keras' order: input, forget, candidate, output."""
        recurrent = self.floats(units, 4 * units, bound=units**-0.5)
        return {**self.layer("lstm", features, 4 * units), "lstm.recurrent": recurrent}


def mlp(batch: int, width: int) -> Problem:
    draw = _Draws()
    weights = {
        **draw.layer("first", 784, width),
        **draw.layer("second", width, width),
        **draw.layer("output", width, CLASSES),
    }
    return Problem(weights, draw.floats(batch, 784), draw.ids(CLASSES, batch))


def deep_mlp(batch: int, width: int, layers: int) -> Problem:
    draw, weights = _Draws(), {}
    for name in [*map(str, range(layers - 1)), "output"]:
        weights.update(draw.layer(name, width, CLASSES if name == "output" else width))
    return Problem(weights, draw.floats(batch, width), draw.ids(CLASSES, batch))


def architecture_batch(
    batch: int, steps: int = 0, pixels: int = 0, layers: int = 0
) -> List[np.ndarray]:
    """Token ids or images, and their classes."""
    draw = _Draws()
    inputs = draw.ids(30000, batch, steps) if steps else draw.floats(batch, pixels, pixels, 3)
    return [inputs, draw.ids(CLASSES, batch)]


def cnn_weights(seed: int = 0) -> Weights:
    draw = _Draws(seed)
    return {
        **draw.layer("first", 8, 8, 1, 16),
        **draw.layer("second", 4, 4, 16, 32),
        **draw.layer("dense", 512, 32),
        **draw.layer("output", 32, CLASSES),
    }


def cnn(batch: int) -> Problem:
    draw = _Draws(1)
    return Problem(cnn_weights(), draw.floats(batch, 28, 28, 1), draw.ids(CLASSES, batch))


def lstm(batch: int, steps: int, units: int) -> Problem:
    """The gates are in `LSTMCell`'s order: input, candidate, forget, output."""
    draw = _Draws()
    weights = {**draw.layer("lstm", 2 * units, 4 * units), **draw.layer("output", units, CLASSES)}
    return Problem(weights, draw.floats(batch, steps, units), draw.ids(CLASSES, batch, steps))


def language_model(batch: int, steps: int, units: int, words: int) -> Problem:
    draw = _Draws()
    weights = {
        "embedding": draw.floats(words, units),
        **draw.keras_lstm(units, units),
        **draw.layer("output", units, words),
    }
    return Problem(weights, draw.ids(words, batch, steps), draw.ids(words, batch, steps))


def transformer(batch: int, steps: int, width: int, layers: int, words: int) -> Problem:
    draw = _Draws()
    weights = {"embedding": draw.floats(words, width), "positions": draw.floats(steps, width)}
    shapes: List[Tuple[str, int, int]] = [
        ("qkv", 1, 3),
        ("mix", 1, 1),
        ("up", 1, 4),
        ("down", 4, 1),
    ]
    for block in range(layers):
        for name, rows, columns in shapes:
            weights.update(draw.layer(f"{block}.{name}", rows * width, columns * width))
        for name in ("norm1", "norm2"):
            weights[f"{block}.{name}.scale"] = 1 + draw.floats(width, bound=0.1)
            weights[f"{block}.{name}.bias"] = draw.floats(width, bound=0.1)
    weights.update(draw.layer("output", width, CLASSES))
    return Problem(weights, draw.ids(words, batch, steps), draw.ids(CLASSES, batch))


def blocks(weights: Dict[str, object]) -> range:
    """The numbers of a transformer's blocks."""
    return range(sum(name.endswith(".qkv.kernel") for name in weights))


def lstm_layer(batch: int, steps: int, inputs: int, units: int) -> Problem:
    """A layer alone. In place of labels there is the cotangent of its outputs."""
    draw = _Draws()
    weights = draw.keras_lstm(inputs, units)
    return Problem(weights, draw.floats(batch, steps, inputs), draw.floats(batch, steps, units))


def swap_middle_gates(array: np.ndarray) -> np.ndarray:
    """Turn Keras' and PyTorch's order of gates into `LSTMCell`'s, or back."""
    first, second, third, fourth = np.split(array, 4, -1)
    return np.concatenate([first, third, second, fourth], -1)


PROBLEMS = {
    problem.__name__: problem
    for problem in (mlp, deep_mlp, cnn, lstm, language_model, transformer, lstm_layer)
}
PROBLEMS["unrolled_lstm"] = lstm
