"""Bad input gets an error that names the argument."""

import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.layers.reference import fed, keras, quick_session
from tests.support import needs_keras_2


@pytest.mark.parametrize(
    "name, value",
    [
        ("dropout", -0.2),
        ("recurrent_dropout", -0.2),
        ("recurrent_dropout", 50),
        ("dropout", 1.0),
        ("dropout", float("nan")),
        ("dropout", "0.2"),
        ("weight_dropout", 1.0),
        ("units", 0),
        ("units", 2.5),
        ("implementation", 3),
        ("seed", 0.5),
        ("projection", 0),
        ("projection_clip", 1.0),
        ("cell_clip", -1.0),
        ("peepholes", "yes"),
        ("zoneout", 1.0),
    ],
)
def test_at_construction(name, value):
    with pytest.raises(tso.InvalidArgumentError, match=f"^{name}={value!r}"):
        tso.lstm_layer(**{"units": 2, name: value})


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"training": "yes"}, "training='yes' is not a flag"),
        ({"mask": np.ones([5, 4], bool)}, r"mask has the shape \(5, 4\)"),
        ({"dropout_masks": {"state": np.ones([4, 2])}}, "must be a dict with the keys"),
        ({"dropout_masks": {"recurrent": np.ones([4, 3, 2])}}, r"\[4, 4, 2\] for a mask per gate"),
        ({"dropout_masks": {"input": np.ones([1, 1, 3])}}, "a row for each sequence"),
        ({"dropout_masks": {"weight": np.ones([4, 2, 8])}}, r"recurrent kernel: \[2, 8\]"),
    ],
)
def test_in_a_call(arguments, message):
    with pytest.raises(tso.InvalidArgumentError, match=message):
        tso.lstm_layer(2, dropout=0.1)(tf.zeros([4, 5, 3]), **arguments)


@needs_keras_2
def test_integer_inputs():
    with pytest.raises(tso.InvalidArgumentError, match="inputs of type int32"):
        tso.lstm_layer(2, dtype="float32")(tf.zeros([4, 5, 3], tf.int32))


def test_unrolling_an_unknown_length():
    with pytest.raises(tso.InvalidArgumentError, match="unroll=True, but the length"):
        tso.lstm_layer(2, unroll=True)(tf.placeholder(tf.float32, [4, None, 3]))


def test_a_state_of_another_batch():
    with pytest.raises(tso.InvalidArgumentError, match=r"Pass \[h\], each with a row"):
        tso.gru_layer(2)(tf.zeros([4, 5, 3]), initial_state=tf.zeros([1, 2]))


def test_a_state_of_another_width_is_refused_while_the_model_is_built():
    x, state = keras.Input([5, 3]), keras.Input([4])
    with pytest.raises(tso.InvalidArgumentError, match=r"\[None, 2\] and \[None, 4\]"):
        tso.lstm_layer(4, projection=2)(x, initial_state=[state, state])


def test_a_gru_has_no_projection():
    with pytest.raises(tso.InvalidArgumentError, match="GRU has no projection"):
        tso.gru_layer(2, projection=1)


@pytest.mark.parametrize("scalar", [np.array, lambda value: np.array(value)[()]])
def test_numpy_scalars_are_numbers(scalar):
    given = {"dropout": 0.5, "zoneout": 0.25, "seed": 3, "projection": 2, "layer_norm": True}
    given.update(units=4, return_sequences=True, compiled=False, cell_clip=2.0)
    layer = tso.lstm_layer(**{name: scalar(value) for name, value in given.items()})
    config = layer.get_config()
    assert json.dumps({name: config[name] for name in given}) == json.dumps(given)
    assert layer.draw_masks(scalar(2), scalar(3))["input"].shape[-1] == 3


def test_drawing_masks():
    layer = tso.lstm_layer(2, dropout=0.1)
    with pytest.raises(tso.InvalidArgumentError, match="input_dim="):
        layer.draw_masks(4)
    with pytest.raises(tso.InvalidArgumentError, match="batch_size=None"):
        layer.draw_masks(None, input_dim=3)


@needs_keras_2
def test_one_mask_is_not_spread_over_a_batch_of_unknown_size():
    x, mask = fed(np.ones([4, 5, 3], "float32")), fed(np.ones([1, 1, 2], "float32"), known=2)
    output = tso.lstm_layer(2)(x, dropout_masks={"recurrent": mask})
    refusal = pytest.raises(tf.errors.InvalidArgumentError, match="masks_for_each_sequence")
    with quick_session() as opened, refusal:
        opened.run(output)
