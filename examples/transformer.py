"""Fine-tunes a small pretrained transformer of Hugging Face with differential privacy.

    pip install '.[tf-keras]' 'transformers<5'
    python -m examples.transformer

The model is all-MiniLM-L6-v2 of Sentence Transformers (Apache 2.0), a download of 90 MB.
"""

import argparse
import os
import time
from typing import Any

import numpy as np

from examples import docstrings

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FROZEN_LAYERS, TOKENS = 4, 24
BATCH_SIZE, EXAMPLES_AT_ONCE, LEARNING_RATE = 128, 64, 2e-3
CLIP_NORM, EPSILON, DELTA = 1.0, 8.0, 1e-5


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--examples", type=int, help="use only so many, for a quick trial")
    return parser.parse_args()


def tokenized(limit: int) -> list:
    """Return the inputs and the labels, for training and for testing."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    form = {"padding": "max_length", "max_length": TOKENS, "truncation": True}
    return [
        (dict(tokenizer(texts[:limit], return_tensors="np", **form)), np.array(labels[:limit]))
        for texts, labels in docstrings.load()
    ]


def pretrained() -> Any:
    """The weights are in PyTorch's layout, which `from_pretrained` fails on in version 4.57."""
    import huggingface_hub
    import safetensors.numpy
    import transformers
    from transformers.modeling_tf_pytorch_utils import load_pytorch_state_dict_in_tf2_model

    config = transformers.AutoConfig.from_pretrained(MODEL, num_labels=len(docstrings.PACKAGES))
    model = transformers.TFAutoModelForSequenceClassification.from_config(config)
    weights = safetensors.numpy.load_file(
        huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    )
    return load_pytorch_state_dict_in_tf2_model(model, weights, model.dummy_inputs, True)


def main() -> None:
    os.environ["TF_USE_LEGACY_KERAS"] = "1"  # Hugging Face's models are made of tf-keras
    import tensorflow as tf

    import tfsafeops as tso

    given = options()
    (x, y), (test_x, test_y) = tokenized(given.examples)
    model = pretrained()
    for layer in [model.bert.embeddings, *model.bert.encoder.layer[:FROZEN_LAYERS]]:
        layer.trainable = False
    model.compile(tf.keras.optimizers.Adam(LEARNING_RATE))  # with no loss, it uses its own

    start = time.perf_counter()
    history = tso.fit_private(
        model,
        x,
        y,
        clip_norm=CLIP_NORM,
        batch_size=BATCH_SIZE,
        examples_at_once=EXAMPLES_AT_ONCE,
        epochs=given.epochs,
        epsilon=EPSILON,
        delta=DELTA,
        verbose=2,
    )
    seconds = time.perf_counter() - start

    accuracy = np.mean(model.predict(test_x, verbose=0).logits.argmax(1) == test_y)
    print(
        f"{len(y)} examples, noise multiplier {history.params['noise_multiplier']:.3f}, epsilon "
        f"{history.history['epsilon'][-1]:.2f}: accuracy {accuracy:.1%} after {seconds:.0f} s"
    )


if __name__ == "__main__":
    main()
