"""Trains DP-SGD on Fashion-MNIST, with the settings of Tramèr and Boneh's Handcrafted-DP.

They report 86.0% at epsilon 3 and delta 1e-5. docs/dp-sgd.md explains the steps.
"""

import argparse
import gzip
import json
import sys
import time
from pathlib import Path
from typing import Any, Dict, Tuple

import numpy as np
from tqdm import tqdm

from benchmarks import problems
from benchmarks.startup import allow_tensorflow_privacy, machine, positive, start_tensorflow

EXPECTED_BATCH = 2048
CLIP_NORM = 0.1
NOISE_MULTIPLIER = 2.15
LEARNING_RATE = 4.0
MOMENTUM = 0.9
DELTA = 1e-5
DEBIAN_DATA = Path("/usr/share/datasets/fashion-mnist")

Dataset = Tuple[np.ndarray, np.ndarray]


def load(directory: Path, part: str) -> Dataset:
    """Read the images, scaled to [0, 1], and the labels of "train" or "t10k"."""

    def read(name: str, header: int) -> np.ndarray:
        with gzip.open(directory / f"{part}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    labels = read("labels-idx1", 8).astype(np.int64)
    images = read("images-idx3", 16).reshape(len(labels), 28, 28, 1)
    return images / np.float32(255), labels


def epsilon(sampling_rate: float, steps: int) -> float:
    """By TensorFlow Privacy's RDP accountant, which assumes Poisson sampling."""
    allow_tensorflow_privacy()
    from tensorflow_privacy.privacy.analysis import rdp_accountant

    orders = [*np.arange(1.1, 11, 0.1), *range(11, 64)]
    rdp = rdp_accountant.compute_rdp(sampling_rate, NOISE_MULTIPLIER, steps, orders)
    return float(rdp_accountant.get_privacy_spent(orders, rdp, target_delta=DELTA)[0])


def train(training: Dataset, test: Dataset, epochs: float, batch: int, seed: int) -> Dict[str, Any]:
    import tensorflow.compat.v1 as tf

    import tfsafeops as tso
    from benchmarks.models import cnn_logits

    tf.set_random_seed(seed)
    images = tf.placeholder(tf.float32, [None, 28, 28, 1])
    labels = tf.placeholder(tf.int64, [None])
    named = {name: tf.Variable(value) for name, value in problems.cnn_weights(seed).items()}
    weights = list(named.values())
    logits = cnn_logits(named, images)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)

    sums = tso.clipped_gradient_sum(losses, weights, CLIP_NORM)
    # The divisor is the expected size of a batch, since its true size depends on the data.
    private = [
        (total + tf.random_normal(tf.shape(total), stddev=CLIP_NORM * NOISE_MULTIPLIER)) / batch
        for total in sums
    ]
    step = tf.train.MomentumOptimizer(LEARNING_RATE, MOMENTUM).apply_gradients(
        zip(private, weights)
    )

    count = len(training[1])
    rate, steps = batch / count, max(1, int(epochs * count / batch))
    result = {"epochs": epochs, "steps": steps, "epsilon": epsilon(rate, steps), "delta": DELTA}
    random = np.random.RandomState(seed)
    start = time.monotonic()
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for done in tqdm(range(1, steps + 1), unit="step", disable=None):
            chosen = random.random_sample(count) < rate
            session.run(step, {images: training[0][chosen], labels: training[1][chosen]})
            if done == steps or int(done * rate) > int((done - 1) * rate):
                guesses = session.run(logits, {images: test[0]}).argmax(1)
                accuracy = float(np.mean(guesses == test[1]))
                tqdm.write(f"Epoch {done * rate:4.1f}: test accuracy {accuracy:.2%}")
                sys.stdout.flush()
    return {**result, "accuracy": accuracy, "seconds": time.monotonic() - start, "seed": seed}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dp_sgd", description=__doc__)
    parser.add_argument("--data", metavar="DIR", type=Path, default=DEBIAN_DATA)
    parser.add_argument("--epochs", type=positive, default=40)
    parser.add_argument("--batch", type=int, default=EXPECTED_BATCH, help="its expected size")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", metavar="FILE", type=Path, help="write the result there")
    options = parser.parse_args()
    try:
        training, test = load(options.data, "train"), load(options.data, "t10k")
    except (OSError, EOFError, ValueError) as error:
        sys.exit(
            f"Cannot read Fashion-MNIST in {options.data} ({error}). Run `apt install "
            "dataset-fashion-mnist`, or name the folder of its four .gz files with --data."
        )
    if not 0 < options.batch <= len(training[1]):
        parser.error(f"--batch must be between 1 and {len(training[1])}")

    start_tensorflow()
    result = train(training, test, options.epochs, options.batch, options.seed)
    print(
        f"Test accuracy {result['accuracy']:.2%} at epsilon {result['epsilon']:.2f}, "
        f"delta {DELTA:g}, after {result['steps']} steps in {result['seconds'] / 60:.1f} minutes."
    )
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps({"machine": machine(), "dp_sgd": result}, indent=1))


if __name__ == "__main__":
    main()
