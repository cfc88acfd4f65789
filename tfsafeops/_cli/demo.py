"""`tfsafeops demo`: trains a character model, then asks which passages move it most."""

import statistics
import sys
import time
from typing import Any, Dict, List

import numpy as np
from tqdm import tqdm

import tfsafeops as tso
from tfsafeops._cli.corpus import STEPS, Corpus
from tfsafeops._kernel import library
from tfsafeops._tf import devices, tf
from tfsafeops._tf.keras import KERAS_USABLE, keras
from tfsafeops._tf.native import failure as kernel_failure

_BATCH = 32
_FEWEST_STEPS = 6  # before that, the ranking is chance
_CHECKED = 3
_TOLERANCE = 1e-3
_MAX_RANKED = 2048
_SHOWN = 5


class _Model:
    """An embedding, an LSTM with recurrent dropout, two GRU cells under Keras 2, and a softmax."""

    def __init__(self, alphabet_size: int, compiled: bool) -> None:
        self.ids = tf.placeholder(tf.int32, [None, STEPS + 1])
        self.training = tf.placeholder_with_default(False, [])
        embedding = tf.get_variable("embedding", [alphabet_size, 32])
        hidden = tf.gather(embedding, self.ids[:, :-1])
        lstm = tso.lstm_layer(96, recurrent_dropout=0.1, return_sequences=True, compiled=compiled)
        hidden = lstm(hidden, training=self.training)
        if KERAS_USABLE:
            stack = tso.multi_rnn_cell(tf.nn.rnn_cell.GRUCell(32), num_layers=2)
            hidden = tf.concat([hidden, tf.nn.dynamic_rnn(stack, hidden, dtype=tf.float32)[0]], 2)
        logits = keras.layers.Dense(alphabet_size)(hidden)
        errors = tf.nn.sparse_softmax_cross_entropy_with_logits(
            labels=self.ids[:, 1:], logits=logits
        )
        self.losses = tf.reduce_mean(errors, 1) / np.log(2)  # bits a character, for each passage
        self.weights = tf.trainable_variables()

        self.gradients = tso.gradients(tf.reduce_mean(self.losses), self.weights)
        self.train = tf.train.AdamOptimizer(0.01).apply_gradients(zip(self.gradients, self.weights))
        self.per_example = tso.per_example_gradients(self.losses, self.weights, method="one_pass")
        self.norms = tso.per_example_gradient_norms(self.losses, self.weights, method="one_pass")
        self.row = tf.placeholder(tf.int32, [])
        stock = tf.gradients(self.losses[self.row], self.weights)
        self.stock_row = [tf.convert_to_tensor(gradient) for gradient in stock]


def main(corpus: Corpus, seconds: float) -> int:
    tf.disable_v2_behavior()
    print(f"TensorFlow {tf.__version__}. {len(corpus.passages):,} passages of {corpus.source}.")
    tf.set_random_seed(0)
    compiled = not kernel_failure() and not devices.has_gpu()
    way = f"the compiled kernel ({library.load().instruction_set})" if compiled else "ordinary ops"
    print(f"The LSTM runs in {way}.")
    model = _Model(corpus.alphabet_size, compiled)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        _train(session, model, corpus, seconds)
        feed = {model.ids: corpus.ids[:_BATCH], model.training: True}
        error = _largest_error(session, model, feed)
        if not error <= _TOLERANCE:
            print(f"Per-example gradients differ from tf.gradients by {error:.1e}", file=sys.stderr)
            return 1
        print(
            f"\nPer-example gradients, in one pass, match tf.gradients on {_CHECKED} passages "
            f"(relative error {error:.0e})."
        )
        _compare_times(session, model, feed)
        _rank(session, model, corpus)
    return 0


def _train(session: tf.Session, model: _Model, corpus: Corpus, seconds: float) -> None:
    random = np.random.RandomState(0)

    def step() -> float:
        batch = corpus.ids[random.randint(len(corpus.ids), size=_BATCH)]
        feed = {model.ids: batch, model.training: True}
        return session.run([model.losses, model.train], feed)[0].mean()

    losses = [step()]  # before the clock starts, since it also optimises the graph
    start = time.monotonic()
    layout = "Training {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    redraw = 0.1 if sys.stderr.isatty() else 2.0
    with tqdm(total=seconds, bar_format=layout, mininterval=redraw) as bar:
        while bar.n < seconds or len(losses) < _FEWEST_STEPS:
            losses.append(step())
            bar.set_postfix_str(f"step {len(losses)}, loss {losses[-1]:.2f}", refresh=False)
            bar.n = min(time.monotonic() - start, seconds)
            bar.update(0)
    print(f"{len(losses)} steps: from {losses[0]:.2f} to {losses[-1]:.2f} bits a character.")


def _largest_error(session: tf.Session, model: _Model, feed: Dict[Any, Any]) -> float:
    errors = []
    for row in range(_CHECKED):
        # One run for both, so that they see the same dropout masks.
        ours, stock = session.run([model.per_example, model.stock_row], {**feed, model.row: row})
        difference = np.concatenate([(rows[row] - one).ravel() for rows, one in zip(ours, stock)])
        size = np.linalg.norm(np.concatenate([one.ravel() for one in stock]))
        errors.append(np.linalg.norm(difference) / size)
    return float(np.max(errors))


def _compare_times(session: tf.Session, model: _Model, feed: Dict[Any, Any]) -> None:
    count = len(feed[model.ids])
    fetches = {
        "one plain gradient of the batch": model.gradients,
        f"all {count} per-example gradients": model.per_example,
        "their norms alone": model.norms,
    }
    times: Dict[str, List[float]] = {label: [] for label in fetches}
    for _ in range(8):
        for label, fetch in fetches.items():
            start = time.perf_counter()
            session.run(fetch, feed)
            times[label].append(time.perf_counter() - start)
    medians = {label: statistics.median(taken[1:]) for label, taken in times.items()}
    plain = next(iter(medians.values()))
    for label, median in medians.items():
        print(f"  {label:<34}{median * 1e3:7.1f} ms {median / plain:5.2f}x")


def _rank(session: tf.Session, model: _Model, corpus: Corpus) -> None:
    total = len(corpus.ids)
    chosen = np.linspace(0, total - 1, min(total, _MAX_RANKED)).astype(int)
    batches = np.array_split(corpus.ids[chosen], -(-len(chosen) // 128))
    norms = np.concatenate([session.run(model.norms, {model.ids: ids}) for ids in batches])
    print(
        f"\nThe largest gradient norms of {len(chosen):,} passages (median {np.median(norms):.2f}):"
    )
    distinct = {corpus.passages[chosen[index]]: norms[index] for index in np.argsort(-norms)}
    for passage in list(distinct)[:_SHOWN]:
        print(f"  {distinct[passage]:6.2f}  {passage!r}")
