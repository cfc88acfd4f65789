"""The keys from which the batches, the noise and a model's own randomness are drawn.

No object keeps one, so neither a pickle nor a forked process can repeat it.
"""

import hashlib
from typing import Any, Optional

import numpy as np

from tfsafeops._tf import contexts, randomness, tensors, tf

KEY_SPEC = randomness.KEY_SPEC


def host_key(seed: Optional[int], *labels: Any) -> np.ndarray:
    """Return a new key from the system or, with a `seed`, the one that `labels` name."""
    if seed is None:
        return randomness.system_key()
    digest = hashlib.sha256(" ".join(map(str, [seed, *labels])).encode()).digest()
    return np.frombuffer(digest[:24], np.int64).copy()


def session_key(graph: tf.Graph) -> tf.Tensor:
    """Return the graph's one key for a model's randomness. Unless it is fed, each run draws it."""
    store = tensors.private_store(graph, "keys")
    if "model" not in store:
        with contexts.inside(graph, None), tf.name_scope("private_randomness/"):
            store["model"] = tf.placeholder_with_default(randomness.fresh_key(), KEY_SPEC.shape)
    return store["model"]


def stream(key: tf.Tensor, number: Any, draw: Any = 0) -> tf.Tensor:
    """Return a key whose bits are independent of those of any other `number` and `draw`."""
    if not (tf.is_tensor(number) or tf.is_tensor(draw)):
        return key + np.array([number, draw, 0], np.int64)
    return key + tf.stack([tf.cast(each, tf.int64) for each in (number, draw, 0)])
