"""The ratios that the library is held to."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence

import numpy as np

from benchmarks import names

Results = Dict[str, Any]


class Target(NamedTuple):
    label: str
    section: str
    numerator: str
    denominators: Sequence[str]  # added up
    limit: Optional[float]
    aim: Optional[float] = None
    cases: Sequence[str] = ()  # all of the section, if empty
    at_least: bool = False
    figure: str = "seconds"

    def holds(self, ratio: float, bound: float) -> bool:
        return ratio >= bound if self.at_least else ratio <= bound


def _per_example_targets() -> List[Target]:
    section, plain = "per-example", [names.PLAIN]
    small, large = ["mlp", "cnn", "lstm"], ["language_model", "transformer"]
    clipped, rows = "`clipped_gradient_sum` / plain gradient", "`per_example_gradients`"
    floor = [names.PLAIN, names.WRITING]
    return [
        Target(clipped, section, names.CLIPPED, plain, 1.2, 1.05, small),
        Target(clipped, section, names.CLIPPED, plain, 1.35, 1.1, large),
        Target(f"{rows} / (plain + writing)", section, names.PER_EXAMPLE, floor, 1.25, 1.05),
        *(
            Target(f"{rows} / {peer}", section, names.PER_EXAMPLE, [peer], 1.05, 0.8)
            for peer in (names.VECTORIZED, names.OPACUS, names.JAX)
        ),
        *(
            Target(
                f"Peak memory, `{name[4:]}` / plain", section, name, plain, 2, figure="peak_bytes"
            )
            for name in (names.CLIPPED, names.NORMS, names.SQUARES, names.DOTS)
        ),
    ]


def _lstm_targets() -> List[Target]:
    one = names.LAYER_ONE_MASK
    faster = [
        ("Keras / `lstm_layer`, a mask per gate", names.KERAS_GATE_MASKS, names.LAYER_GATE_MASKS),
        ("Keras / `lstm_layer`, one mask", names.KERAS_ONE_MASK, one),
        ("`LSTMBlockFusedCell` / `lstm_layer`", names.FUSED, one),
    ]
    return [
        *(
            Target(label, "lstm", peer, [ours], *bounds, at_least=True)
            for (label, peer, ours), bounds in zip(faster, [(2, 3), (1.5, 2), (1.5, 2)])
        ),
        Target("`lstm_layer` / three matmuls", "lstm", one, [names.MATMULS], 1.4, 1.15),
        Target("Step by step / three matmuls", "lstm", names.STEPWISE, [names.MATMULS], None),
        Target("`lstm_layer` / PyTorch", "lstm", one, [names.PYTORCH], None, 1),
        *(
            Target(
                f"Keras / `gru_layer`, {form}",
                "lstm",
                names.KERAS_GRU.format(form),
                [names.GRU.format(form)],
                limit=2,
                aim=3,
                at_least=True,
            )
            for form in names.GRU_FORMS.values()
        ),
        Target(
            "`lstm_layer`, eager / in `tf.function`", "lstm", names.EAGER, [names.IN_FUNCTION], 1.3
        ),
    ]


_MODELS = [f"gradients of {model}" for model in ("lstm", "cnn", "transformer")]
_LOOPS = ["map_fn", "scan"]
TARGETS = [
    *_per_example_targets(),
    *_lstm_targets(),
    # Linear growth gives 10. The margin is for the caches that the larger case overflows.
    Target("Ten times the batch", "growth", names.MORE_EXAMPLES, [names.BASE], 12, 10),
    Target("Ten times the steps", "growth", names.MORE_STEPS, [names.BASE], 12, 10),
    Target("`gradients` / stock", "drop-in", names.SAFE, [names.STOCK], 1.05, cases=_MODELS),
    Target("`map_fn`, `scan` / stock", "drop-in", names.SAFE, [names.STOCK], 1.1, cases=_LOOPS),
    Target("Building `gradients` / stock", "building", names.GRADIENTS, [names.PLAIN], 1.5),
    Target(
        "Building `per_example_gradients` / stock", "building", names.PER_EXAMPLE, [names.PLAIN], 3
    ),
]


def ratios(target: Target, results: Results) -> Dict[str, float]:
    """By case. NaN where one of our own rows failed; a case whose peer failed is left out."""
    found = {}
    for table in results["tables"]:
        if table["section"] != target.section or table["case"] not in (
            target.cases or [table["case"]]
        ):
            continue
        rows = {row["name"]: row for row in table["rows"]}
        used = [rows.get(name) for name in (target.numerator, *target.denominators)]
        if any(row is None or (row["peer"] and "failure" in row) for row in used):
            continue
        top, *bottom = (
            np.nan if "failure" in row else np.median(row[target.figure]) for row in used
        )
        found[table["case"]] = float(top / sum(bottom))
    if target.section == "lstm" and found:
        return {"geometric mean": float(np.exp(np.mean(np.log(list(found.values())))))}
    return found


def verdict(target: Target, measured: Dict[str, float]) -> str:
    if not measured:
        return "not measured"
    if target.limit is None and target.aim is None:
        return "for scale"
    for word, bound in (("aim reached", target.aim), ("met", target.limit)):
        if bound is not None and all(target.holds(ratio, bound) for ratio in measured.values()):
            return word
    return "aim not reached" if target.limit is None else "**missed**"
