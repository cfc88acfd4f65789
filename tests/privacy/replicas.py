"""Checks that need a process of their own. Prints some noise, for another to compare with."""

import numpy as np
import tensorflow
import tensorflow.compat.v1 as tf

from tests.privacy import oracle
from tests.privacy.test_optimizer import Linear, embedded, private
from tests.support import TF1, run, session


def mirrored(make, calls):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    with strategy.scope():
        model, unused = Linear(), tf.Variable(tf.zeros([20000]))
        exact = private(make(1.0), accumulation_steps=calls)
        noisy = private(
            make(1.0), accumulation_steps=calls, noise_multiplier=2, seed=calls - 1 or None
        )

    def replica():
        half = tf.distribute.get_replica_context().replica_id_in_sync_group
        x, y = (tf.gather(np.stack(np.split(each, 2)), half) for each in (oracle.X, oracle.Y))
        losses = model(x, y)
        steps = [
            exact.minimize(losses, var_list=model.weights),
            noisy.minimize(tf.stop_gradient(losses) + 0 * unused[0], var_list=[unused]),
        ]
        return tf.group(steps) if TF1 else None

    weights = [*model.weights, *strategy.experimental_local_results(unused)]
    if TF1:
        with strategy.scope():
            step = strategy.experimental_local_results(strategy.experimental_run_v2(replica))
        with session() as opened:
            for _ in range(calls):
                opened.run(step)
            found = opened.run(weights)
    else:
        step = tf.function(lambda: strategy.run(replica))
        for _ in range(calls):
            step()
        found = [each.numpy() for each in weights]
    oracle.assert_close(found[:2], oracle.after_a_step(1.5, 10 / calls))
    oracle.assert_gaussian(found[2], 2 * 1.5 / 10)
    np.testing.assert_array_equal(found[2], found[3])


def pooled():
    images, kernel = tf.placeholder(tf.float32, [None, 6, 6, 1]), tf.Variable(tf.ones([3, 3, 1, 4]))
    features = tf.nn.relu(tf.nn.conv2d(images, kernel, 1, "SAME"))
    loss = tf.reduce_mean(tf.nn.max_pool2d(features, 2, 2, "VALID"))
    ((gradient, _),) = private(clip_norm=0.5).compute_gradients(loss)
    norms = [np.linalg.norm(run(gradient, {images: np.ones([n, 6, 6, 1])})) for n in (0, 3)]
    np.testing.assert_allclose(norms, [0, 3 * 0.5 / 10], 1e-5)


if __name__ == "__main__":
    if not TF1:
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
    for accumulated in (1, 2):
        with tf.Graph().as_default() if TF1 else tf.device(None):
            kind = tf.train.GradientDescentOptimizer if TF1 else tensorflow.keras.optimizers.SGD
            mirrored(kind, accumulated)
    with tf.Graph().as_default():
        pooled()
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        ids, gradients = embedded()
        print(*run(gradients[0], {ids: []})[0])
