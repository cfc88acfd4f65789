"""The ratios that the library is held to."""

import functools
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Sequence

import numpy as np

from benchmarks import names

Results = Dict[str, Any]
MEAN = "geometric mean"


class Target(NamedTuple):
    label: str
    numerator: str
    denominators: Sequence[str]
    limit: float
    combine: Callable[[Iterable[float]], float] = sum  # the denominators
    section: str = ""
    cases: Sequence[str] = ()  # all of the section, if empty
    but: Sequence[str] = ()
    at_least: bool = False
    figure: str = "seconds"

    def is_missed(self, case: str, ratio: float) -> bool:
        """A layer's target is for the mean over the sizes. Any other is for every case."""
        if self.section == "lstm" and case != MEAN:
            return False
        return not (ratio >= self.limit if self.at_least else ratio <= self.limit)


def _per_example_targets() -> List[Target]:
    of = functools.partial(Target, section="per-example")
    plain, clipped, rows = [names.PLAIN], names.CLIPPED, names.PER_EXAMPLE
    floor = [names.PLAIN, names.WRITING]
    return [
        of("Clipped sum / plain gradient", clipped, plain, 1.15),
        of("Clipped sum / the fastest of Opacus and JAX", clipped, names.CLIPPING_PEERS, 0.5, min),
        of("All gradients / (plain + writing them)", rows, floor, 1.15),
        of("All gradients / JAX", rows, [names.JAX], 1),
        of("All gradients / Opacus", rows, [names.OPACUS], 1),
        of("All gradients / `tf.vectorized_map`", rows, [names.VECTORIZED], 1.05),
        *(
            of(f"Peak memory, `{name[4:]}` / plain", name, plain, 2, figure="peak_bytes")
            for name in (names.CLIPPED, names.NORMS, names.SQUARES, names.DOTS)
        ),
    ]


def _lstm_targets() -> List[Target]:
    of = functools.partial(Target, section="lstm")
    beats = functools.partial(of, at_least=True)
    lstm, gru = names.LSTM_ONE_MASK, names.GRU_ONE_MASK
    one_mask = names.COMPILED.format(lstm)
    layers = [("compiled", names.COMPILED, {lstm: 3, gru: 3})]
    layers += [("portable", names.PORTABLE, {lstm: 1.5, gru: 2})]
    cells = [("compiled", names.COMPILED_RNN, 2.2), ("portable", names.PORTABLE_RNN, 1.5)]
    projected = names.COMPILED_RNN.format(names.PROJECTED_CELL)
    return [
        of("Compiled LSTM / three matmuls", one_mask, [names.MATMULS], 1.3),
        of("Compiled LSTM / PyTorch without dropout", one_mask, [names.PYTORCH], 1),
        of("Compiled projected cell / PyTorch", projected, [names.PYTORCH_PROJECTED], 1),
        *(
            beats(f"Keras / {word} {form}", names.KERAS.format(form), [path.format(form)], limit)
            for word, path, limits in layers
            for form, limit in limits.items()
        ),
        *(
            beats(
                f"Stock / {word} {cell}", names.STOCK_RNN.format(cell), [path.format(cell)], limit
            )
            for word, path, limit in cells
            for cell in names.CELLS
        ),
        Target(
            "Default layer / `compiled=True`",
            names.DEFAULT_LAYER,
            [names.COMPILED_LAYER],
            1.03,
            section="keras",
        ),
    ]


def _other_targets() -> List[Target]:
    safe = functools.partial(Target, denominators=[names.STOCK], section="drop-in")
    built = functools.partial(Target, denominators=[names.PLAIN], section="building")
    sparse = functools.partial(
        Target, numerator=names.CLIPPED, denominators=[names.PLAIN], section="research"
    )
    uneven = [names.ONE_LONG_EXAMPLE]
    again = functools.partial(Target, section="recomputation")
    loops = ["map_fn", "scan"]
    return [
        sparse("Clipped sum / plain step", limit=1.5, but=uneven),
        sparse("The same, one long example", limit=3, cases=uneven),
        sparse("Its peak memory", limit=3, cases=uneven, figure="peak_bytes"),
        Target("Eager / `tf.function`", names.EAGER, [names.IN_FUNCTION], 1.3, section="eager"),
        safe("`gradients` / stock", names.SAFE, limit=1.05, cases=["lstm", "cnn", "transformer"]),
        safe("`gradients`, singular branches / stock", names.SAFE, limit=1.15, cases=["branches"]),
        safe(
            "Hessian-vector product / gradient",
            names.CURVATURE,
            denominators=[names.GRADIENTS],
            limit=4,
        ),
        safe("`map_fn`, `scan` / stock", names.SAFE, limit=1.1, cases=loops),
        again(
            "Peak memory / `tf.recompute_grad`", names.SAFE, [names.STOCK], 1.1, figure="peak_bytes"
        ),
        again("Hessian-vector product / gradient", names.HESSIAN_PRODUCT, [names.GRADIENTS], 4),
        built("`gradients` / stock", names.GRADIENTS, limit=1.5),
        built("`clipped_gradient_sum` / stock", names.CLIPPED, limit=4),
        built("`per_example_gradients` / stock", names.PER_EXAMPLE, limit=3),
    ]


def _private_targets() -> List[Target]:
    target = functools.partial(Target, section="private")
    ours = {"`fit_private`": names.PRIVATE_FIT, "With `lstm_layer`": names.PRIVATE_FIT_LAYER}
    memory = functools.partial(target, numerator=names.LARGE_BATCH_IN_PARTS, figure="peak_bytes")
    return [
        *(target(f"{label} / stock `fit`", name, [names.FIT], 1.3) for label, name in ours.items()),
        *(
            target(f"{label} / Opacus", name, [names.OPACUS_EPOCH], 1)
            for label, name in ours.items()
        ),
        target("Each example alone / its plain steps", names.EACH_ALONE, [names.PLAIN_STEPS], 1.3),
        memory(
            "Memory, 8 batches in 8 parts / 1 batch", denominators=[names.PRIVATE_FIT], limit=1.5
        ),
        memory(
            "Memory, 8 batches in 8 parts / at once", denominators=[names.LARGE_BATCH], limit=0.25
        ),
    ]


def _architecture_targets() -> List[Target]:
    of = functools.partial(Target, section="architectures")
    ours, plain = names.PRIVATE_STEP, [names.PLAIN_STEP]
    return [
        of("Private step / (plain step + noise)", ours, [*plain, names.NOISE], 1.25),
        of("Private step / the fastest of Opacus", ours, names.OPACUS_STEPS, 0.7, min),
        of("Time to the end of the first step / plain", ours, plain, 2.5, figure="build_seconds"),
        of("Peak memory / plain", ours, plain, 1.2, cases=["gpt2"], figure="peak_bytes"),
        of("Building `clipped_gradient_sum` / stock", names.CLIPPED, [names.PLAIN], 4),
    ]


TARGETS = [
    *_per_example_targets(),
    *_architecture_targets(),
    *_lstm_targets(),
    *_private_targets(),
    *_other_targets(),
]


def _times(section: str, ours: str, *others: str, **options: Any) -> Target:
    return Target("", ours, others, np.inf, section=section, **options)


_STEP = functools.partial(_times, "architectures", names.PRIVATE_STEP)
_FORMS = (names.LSTM_ONE_MASK, names.GRU_ONE_MASK)
# The README's table: a call, what it is compared with, and the ratios whose range it gives.
HEADLINES = [
    (
        "`clipped_gradient_sum`, five small models",
        "`tf.gradients`",
        [_times("per-example", names.CLIPPED, names.PLAIN)],
    ),
    ("A private step, real architectures", "a step of `fit`", [_STEP(names.PLAIN_STEP)]),
    ("The same step", "the fastest mode of Opacus", [_STEP(*names.OPACUS_STEPS, combine=min)]),
    (
        "`lstm_layer` and `gru_layer`, compiled",
        "Keras' layers with recurrent dropout",
        [_times("lstm", names.COMPILED.format(f), names.KERAS.format(f)) for f in _FORMS],
    ),
    (
        "`dynamic_rnn`, compiled",
        "`tf.nn.dynamic_rnn`",
        [
            _times("lstm", names.COMPILED_RNN.format(c), names.STOCK_RNN.format(c))
            for c in names.CELLS
        ],
    ),
    (
        "`gradients`",
        "`tf.gradients`",
        [_times("drop-in", names.SAFE, names.STOCK, cases=["lstm", "cnn", "transformer"])],
    ),
]


def ratios(target: Target, results: Results) -> Dict[str, float]:
    """By case. NaN where one of our own rows failed. A peer that failed proves nothing."""
    found = {}
    for table in results["tables"]:
        is_meant = table["case"] in (target.cases or [table["case"]])
        if table["section"] != target.section or not is_meant or table["case"] in target.but:
            continue
        figures = {
            row["name"]: np.nan if "failure" in row else np.median(row[target.figure])
            for row in table["rows"]
            if (not row["peer"] if "failure" in row else target.figure in row)
        }
        bottom = [figures[name] for name in target.denominators if name in figures]
        if target.numerator in figures and bottom:
            found[table["case"]] = float(figures[target.numerator] / target.combine(bottom))
    if target.section == "lstm" and found:
        found[MEAN] = float(np.exp(np.mean(np.log(list(found.values())))))
    return found
