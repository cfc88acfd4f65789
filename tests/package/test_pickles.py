"""What 0.1.0 pickled still loads, and what is pickled today names no path that may move."""

import gzip
import importlib
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.cli.launch import python, tfsafeops
from tests.package import make_golden
from tests.support import needs_tf_keras, session

GOLDEN = Path(__file__).parent / "golden"
LASTING = {"tfsafeops", "tfsafeops.errors", "tfsafeops._stored"}


def golden(name):
    return gzip.decompress((GOLDEN / f"{name}.pickle.gz").read_bytes())


def own_modules_in(data):
    modules = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Recording(io.BytesIO(data)).load()
    return {module for module in modules if module.startswith("tfsafeops")}


def test_public_names_and_results_load():
    assert "tfsafeops.rnn._layer" in own_modules_in(golden("plain"))
    old = pickle.loads(golden("plain"))
    assert len(old["names"]) == 29
    assert [name for name, value in old["names"].items() if value is not getattr(tso, name)] == []
    assert old["custom objects"] == {"LSTM": tso.LSTM, "tfsafeops>LSTM": tso.LSTM}
    assert type(old["error"]) is tso.ExamplesMixError and str(old["error"]) == "text"
    (entry,), (finding,) = old["entries"], old["findings"]
    assert (entry.name, entry.method) == ("w:0", "one_pass")
    assert str(finding).startswith("temporary_variable: map/while/AddN\n")
    assert (old["restored"].mapped, old["restored"].unused) == ({}, ["other"])


def test_old_paths_hold_nothing_but_what_was_stored():
    assert not hasattr(importlib.import_module("tfsafeops.rnn._layer"), "gradients")
    assert not hasattr(importlib.import_module("tfsafeops.rnn"), "LSTM")
    with pytest.raises(ImportError):
        importlib.import_module("tfsafeops.rnn._lstm_step")


def test_an_optimizer_loads_and_is_still_safe():
    optimizer = pickle.loads(golden("plain"))["optimizer"]
    assert type(optimizer) is type(tso.safe_optimizer(tf.train.AdamOptimizer()))
    w = tf.Variable(2.0)
    step = optimizer.minimize(w * w)
    with session() as opened:
        opened.run(step)
        assert opened.run(w) == 1.0


@needs_tf_keras
@pytest.mark.eager
def test_layers_and_models_load():
    old = pickle.loads(golden("keras"))
    rebuilt = tensorflow.keras.models.model_from_json(old["json"])
    rebuilt.set_weights(old["model"].get_weights())
    for model in (old["layer"], old["model"], rebuilt):
        np.testing.assert_allclose(model(make_golden.X), old["output"], atol=1e-6)
    for layer in (old["layer"], old["model"].layers[0], rebuilt.layers[0]):
        assert (type(layer), layer.recurrent_dropout, layer.seed) == (tso.LSTM, 0.25, 7)
    assert str(old["explanation"]).split()[:2] == ["w:0", "one_pass"]


@needs_tf_keras
@pytest.mark.eager
def test_cells_load_and_still_drop():
    old = pickle.loads(golden("keras"))
    assert type(old["wrapper"]) is tso.RecurrentDropoutWrapper
    assert old["stack"].state_size == (2, 2)
    inputs, state = tf.ones([64, 3]), tf.ones([64, 2])
    outputs = tf.function(lambda: old["wrapper"](inputs, state)[0])().numpy()
    assert len(np.unique(outputs.round(5), axis=0)) == 4  # every mask of two units


@pytest.mark.eager
@pytest.mark.parametrize("kind", ["plain", pytest.param("keras", marks=needs_tf_keras)])
def test_new_pickles_hold_lasting_paths(kind):
    made = getattr(make_golden, kind)()
    assert own_modules_in(pickle.dumps(made)) <= LASTING
    assert "tfsafeops." not in made.get("json", "")


@pytest.mark.slow
@pytest.mark.parametrize("start", [python, lambda path: tfsafeops("run", path)], ids=["py", "run"])
def test_a_program_that_imports_nothing_can_load_them(tmp_path, start):
    script = tmp_path / "load.py"
    script.write_text(f"import pickle; print(pickle.loads({golden('plain')})['restored'].unused)")
    result = start(script)
    assert result.stdout == "['other']\n", result.stderr
