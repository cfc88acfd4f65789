"""Each family of models goes from its scalar loss to clipping in one pass, with no edit."""

import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, assert_close, check, draws_masks, quick_only
from tests.per_example.families import CONTRIB, KINDS
from tests.support import needs_contrib, session

FAMILIES = {**KINDS, **CONTRIB}
# Their decoders and their attention may see the padded length.
DOUBTED = {"gnmt"}
# Their inputs do not have a row for each example.
BY_ITEM = {"message_passing"}


@pytest.mark.parametrize(
    "name",
    [
        *quick_only(
            ["pointer_generator", "physics_informed_network", "masked_token_predictor"], KINDS
        ),
        *(pytest.param(name, marks=[needs_contrib, pytest.mark.slow]) for name in CONTRIB),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_family(name):
    data = Data(dtype=tf.float32)
    loss = FAMILIES[name](data)
    losses = tso.per_example_losses(loss)
    assert bool(check(losses, data, reductions=False)) == (name in DOUBTED)
    if name not in DOUBTED | BY_ITEM and not draws_masks(loss.graph):
        with session() as opened:
            alone = opened.run(loss, {tensor: value[1:2] for tensor, value in data.feed.items()})
            assert_close(opened.run(losses, data.feed)[1], alone, 1e-4, "the loss")
