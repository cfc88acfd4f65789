"""Trains DP-SGD on Fashion-MNIST, with the settings of Tramèr and Boneh's Handcrafted-DP.

They report 86.0% at epsilon 3 and delta 1e-5. docs/performance.md lists the settings.
"""

import argparse
import gzip
import json
import sys
import time
from pathlib import Path
from typing import Any, Dict, Tuple

import numpy as np

from benchmarks import problems
from benchmarks.startup import machine, start_tensorflow

EXPECTED_BATCH = 2048
CLIP_NORM = 0.1
EPSILON = 3.0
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


def train(training: Dataset, test: Dataset, epochs: int, batch: int, seed: int) -> Dict[str, Any]:
    import tensorflow as tf

    import tfsafeops as tso
    from benchmarks.keras_models import cnn

    model = cnn(problems.cnn_weights(seed))
    model.compile(
        tf.keras.optimizers.SGD(LEARNING_RATE, MOMENTUM),
        tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[tf.keras.metrics.SparseCategoricalAccuracy("accuracy")],
    )
    start = time.monotonic()
    logs = tso.fit_private(
        model,
        *training,
        clip_norm=CLIP_NORM,
        batch_size=batch,
        epochs=epochs,
        epsilon=EPSILON,
        delta=DELTA,
        seed=seed,
        validation_data=test,
        verbose=1 if sys.stdout.isatty() else 2,
    ).history
    return {
        "epochs": epochs,
        "steps": epochs * len(training[1]) // batch,
        "epsilon": logs["epsilon"][-1],
        "delta": DELTA,
        "accuracy": float(logs["val_accuracy"][-1]),
        "seconds": time.monotonic() - start,
        "seed": seed,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dp_sgd", description=__doc__)
    parser.add_argument("--data", metavar="DIR", type=Path, default=DEBIAN_DATA)
    parser.add_argument("--epochs", type=int, default=40)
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
    if options.epochs < 1:
        parser.error("--epochs must be 1 or more")

    start_tensorflow(graphs=False)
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
