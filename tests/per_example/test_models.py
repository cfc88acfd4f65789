import pytest

from tests.per_example.checker import Data, check, quick_only
from tests.per_example.models import CONTRIB, FEED_FORWARD, LOOPS
from tests.support import control_flow, needs_contrib, needs_keras_2

REDUCED = {
    "language_model",
    "microbatches",
    "weights_in_a_branch",
    "loops_that_do_not_run",
    "conv_lstm",
}


@pytest.mark.parametrize("name", quick_only(["microbatches", "fed_weight_decay"], FEED_FORWARD))
def test_a_model_takes_one_pass(name):
    data = Data(batch=2)
    check(FEED_FORWARD[name](data), data, reductions=name in REDUCED)


@pytest.mark.parametrize(
    "name",
    [
        *quick_only(["weights_in_the_other_branch", "bidirectional_from_a_learned_state"], LOOPS),
        *(pytest.param(n, marks=[needs_contrib, pytest.mark.slow]) for n in CONTRIB),
    ],
)
@needs_keras_2
@pytest.mark.quick_cases(1)
def test_a_model_with_v1_control_flow_takes_one_pass(name):
    data = Data(batch=2)
    with control_flow(1):
        check(
            {**LOOPS, **CONTRIB}[name](data),
            data,
            reductions=name in REDUCED,
            optimised=name.startswith("weights"),
        )
