"""Per-example gradients and their reductions, beside every other way to get them."""

import functools
from typing import Any, Callable, Dict, Iterator, List, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from benchmarks import names, problems, sizes
from benchmarks.comparison import Entry, compare
from benchmarks.graphs import DEVICES, GraphCandidate, Setting, config_for, dense
from benchmarks.models import Model, Stage
from benchmarks.sections import Table, table
from benchmarks.startup import compiles_with_xla

Method = Callable[[Model], Sequence[tf.Tensor]]
Expected = Dict[str, List[np.ndarray]]

_IN_PEERS = ("mlp", "cnn", "lstm", "language_model", "transformer")


def plain(model: Model) -> List[tf.Tensor]:
    return dense(tf.gradients(model.losses(), model.weights))


def _writing(model: Model) -> List[tf.Tensor]:
    value = tf.reshape(model.weights[-1], [-1])[0]
    return [tf.fill([model.batch, *weight.shape.as_list()], value) for weight in model.weights]


def _per_example(model: Model) -> List[tf.Tensor]:
    return tso.per_example_gradients(model.losses(), model.weights, method="one_pass")


def _clipped(model: Model) -> List[tf.Tensor]:
    losses = model.losses()
    return tso.clipped_gradient_sum(losses, model.weights, problems.CLIP_NORM, method="one_pass")


def _norms(model: Model) -> List[tf.Tensor]:
    return [tso.per_example_gradient_norms(model.losses(), model.weights, method="one_pass")]


def _squares(model: Model) -> List[tf.Tensor]:
    return tso.squared_gradient_sum(model.losses(), model.weights, method="one_pass")


def _dots(model: Model) -> List[tf.Tensor]:
    vectors = dense(model.weights)
    return [
        tso.per_example_gradient_dots(model.losses(), model.weights, vectors, method="one_pass")
    ]


def _vectorized_map(model: Model) -> List[tf.Tensor]:
    def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """pfor has no converter for the sparse op."""
        chosen = tf.one_hot(labels, logits.shape.as_list()[-1])
        return -tf.reduce_sum(chosen * tf.nn.log_softmax(logits), -1)

    def one(example: Any) -> List[tf.Tensor]:
        loss = model.losses(*(tf.expand_dims(part, 0) for part in example), cross_entropy)
        return dense(tf.gradients(loss, model.weights))

    return tf.vectorized_map(one, (model.inputs, model.labels))


OURS: Dict[str, Method] = {
    names.PER_EXAMPLE: _per_example,
    names.CLIPPED: _clipped,
    names.NORMS: _norms,
    names.SQUARES: _squares,
    names.DOTS: _dots,
}


def reference(case: str, problem: problems.Problem, device: str) -> Expected:
    """Every result, from stock gradients of batches that hold one example."""
    stage = Stage()
    with tf.Graph().as_default() as graph, tf.device(DEVICES[device]):
        model = Model(case, problem, stage)
        inputs, labels = (tf.identity(part[:1]) for part in (model.inputs, model.labels))
        gradients = dense(tf.gradients(model.losses(inputs, labels), model.weights))
    weights = [weight.ravel() for weight in problem.weights.values()]
    read = [np.divmod(problems.SAMPLED % (model.batch * len(w)), len(w)) for w in weights]
    rows = np.zeros([len(weights), len(problems.SAMPLED)])
    samples, norms, dots = [], [], []
    with tf.Session(graph=graph, config=config_for(device)) as session:
        stage.load(session)
        for index in range(model.batch):
            feed = {inputs: problem.inputs[index, None], labels: problem.labels[index, None]}
            parts = [part.ravel() for part in session.run(gradients, feed)]
            for row, part, (examples, columns) in zip(rows, parts, read):
                row[examples == index] = part[columns[examples == index]]
            samples.append([problems.sample(part) for part in parts])
            norms.append(np.sqrt(sum(np.sum(part * part) for part in parts)))
            dots.append(sum(np.sum(part * weight) for part, weight in zip(parts, weights)))
    scales = np.minimum(1, problems.CLIP_NORM / np.array(norms))
    return {
        names.PLAIN: list(np.sum(samples, 0)),
        names.PER_EXAMPLE: list(rows),
        names.CLIPPED: list(np.einsum("b,bws->ws", scales, samples)),
        names.NORMS: [problems.sample(norms)],
        names.SQUARES: list(np.sum(np.square(samples), 0)),
        names.DOTS: [problems.sample(dots)],
    }


def candidate(
    method: Method, case: str, problem: problems.Problem, device: str, stays: bool = True
) -> Callable[[], GraphCandidate]:
    return functools.partial(
        GraphCandidate, lambda stage: method(Model(case, problem, stage)), device, stays=stays
    )


def _entries(case: str, size: sizes.Size, setting: Setting) -> Iterator[Entry]:
    problem = problems.PROBLEMS[case](**size)
    expected = reference(case, problem, setting.device)
    on_device = functools.partial(candidate, case=case, problem=problem, device=setting.device)
    yield Entry(names.PLAIN, on_device(plain, stays=False), expected[names.PLAIN], 1.5, peer=False)
    yield Entry(names.WRITING, on_device(_writing), share=0.3, peer=False)
    for name, method in OURS.items():
        is_timed = name in (names.PER_EXAMPLE, names.CLIPPED)  # the others' targets are of memory
        if is_timed or not compiles_with_xla():
            yield Entry(name, on_device(method), expected[name], 1.5 * is_timed, peer=False)

    rows, clipped = expected[names.PER_EXAMPLE], expected[names.CLIPPED]
    if not compiles_with_xla():
        yield Entry(names.VECTORIZED, on_device(_vectorized_map, stays=False), rows, 0.3)
    if setting.frameworks and case in _IN_PEERS:
        wanted = dict.fromkeys([names.OPACUS, names.JAX], rows)
        wanted.update(dict.fromkeys(names.CLIPPING_PEERS, clipped))
        for name, values in wanted.items():
            build = functools.partial(setting.frameworks.candidate, name, case, size)
            yield Entry(name, build, values, 1.0 if "JAX" in name else 0.3)


def tables(setting: Setting) -> Iterator[Table]:
    for case, size in sizes.MODELS[setting.sizes].items():
        if case in setting.models:
            yield table(case, size, compare(list(_entries(case, size, setting)), setting.seconds))
