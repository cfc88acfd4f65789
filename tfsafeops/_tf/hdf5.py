"""Where Keras reads an `.h5` file. It has no hook for converting what it finds there."""

import functools
import re
import sys
import threading
from typing import Any, Callable, Dict, List, Sequence

from tfsafeops._tf.keras import KERAS_3, keras

Convert = Callable[[Any, Sequence[Any]], Sequence[Any]]  # a layer, and the arrays saved for it

_MODULES = ("saving.hdf5_format", "saving.legacy.hdf5_format", "legacy.saving.legacy_h5_format")


@functools.lru_cache(maxsize=None)
def convert_on_loading(cls: type, convert: Convert) -> None:
    """Have the weights for each layer of `cls` go through `convert`. Others' are not affected."""
    package = re.split(r"\.(?:engine|layers)\.", keras.layers.Layer.__module__)[0]
    for module in filter(None, (sys.modules.get(f"{package}.{name}") for name in _MODULES)):
        (_in_keras_3 if KERAS_3 else _in_keras_2)(module, cls, convert)


def _in_keras_2(module: Any, cls: type, convert: Convert) -> None:
    stock = module._convert_rnn_weights

    @functools.wraps(stock)
    def convert_rnn_weights(layer: Any, weights: Sequence[Any]) -> Sequence[Any]:
        return (convert if isinstance(layer, cls) else stock)(layer, weights)

    module._convert_rnn_weights = convert_rnn_weights


def _in_keras_3(module: Any, cls: type, convert: Convert) -> None:
    """The function that reads a group's arrays is not told their layer, so its callers note it."""
    loading = threading.local()
    read_arrays = module.load_subset_weights_from_hdf5_group

    def in_order(file: Any, model: Any) -> Dict[str, Any]:
        listed = module.load_attributes_from_hdf5_group
        names = [name for name in listed(file, "layer_names") if listed(file[name], "weight_names")]
        return dict(zip(names, filter(module._legacy_weights, model.layers)))

    def by_name(file: Any, model: Any) -> Dict[str, Any]:
        return {layer.name: layer for layer in model.layers if layer.name in file}

    def noting(load: Any, pair: Callable[[Any, Any], Dict[str, Any]]) -> Any:
        @functools.wraps(load)
        def load_weights(file: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            if not _layers_in(model, cls):
                return load(file, model, *args, **kwargs)
            loading.layers = {file[name].name: layer for name, layer in pair(file, model).items()}
            try:
                return load(file, model, *args, **kwargs)
            finally:
                del loading.layers

        return load_weights

    @functools.wraps(read_arrays)
    def read_and_convert(group: Any) -> List[Any]:
        arrays, outer = read_arrays(group), getattr(loading, "layers", {}).get(group.name)
        weights = [] if outer is None else module._legacy_weights(outer)
        if weights and len(weights) == len(arrays):
            positions = {id(weight): at for at, weight in enumerate(weights)}
            for layer in _layers_in(outer, cls):
                own = [positions[id(weight)] for weight in module._legacy_weights(layer)]
                for at, array in zip(own, convert(layer, [arrays[at] for at in own])):
                    arrays[at] = array
        return arrays

    module.load_subset_weights_from_hdf5_group = read_and_convert
    module.load_weights_from_hdf5_group = noting(module.load_weights_from_hdf5_group, in_order)
    module.load_weights_from_hdf5_group_by_name = noting(
        module.load_weights_from_hdf5_group_by_name, by_name
    )


@functools.lru_cache(maxsize=None)
def let_keras_3_read_old_models(cls: type) -> None:
    """Only loads whose `custom_objects` name `cls` are affected."""
    module: Any = sys.modules.get("keras.src.legacy.saving.saving_utils") if KERAS_3 else None
    if module is None:
        return
    stock = module.model_from_config

    @functools.wraps(stock)
    def model_from_config(config: Any, custom_objects: Any = None) -> Any:
        if isinstance(config, dict) and cls in (custom_objects or {}).values():
            config = _without_initializers_dtypes(config)
            if config.get("class_name") == "Sequential":
                config["config"] = _with_an_input_layer(config["config"])
        return stock(config, custom_objects=custom_objects)

    module.model_from_config = model_from_config


def _without_initializers_dtypes(config: Any, key: str = "") -> Any:
    """Return a copy. TensorFlow 1 saves a dtype with each initializer, which Keras 3 refuses."""
    if isinstance(config, list):
        return list(map(_without_initializers_dtypes, config))
    if not isinstance(config, dict):
        return config
    config = {name: _without_initializers_dtypes(value, name) for name, value in config.items()}
    if key.endswith("initializer") and hasattr(keras.initializers, config.get("class_name", "")):
        config["config"].pop("dtype", None)
    return config


def _with_an_input_layer(sequential: Any) -> Dict[str, Any]:
    """Keras 3 misreads a first layer's `batch_input_shape`, and the bare list of Keras 2.0."""
    config = {"name": None, "layers": sequential} if isinstance(sequential, list) else sequential
    for first in config["layers"][:1]:
        own = first["config"]
        if first["class_name"] != "InputLayer" and "batch_input_shape" in own:
            given = {key: own.get(key) for key in ("batch_input_shape", "dtype")}
            start = {"class_name": "InputLayer", "config": given}
            return {**config, "layers": [start, *config["layers"]]}
    return config


def _layers_in(outer: Any, cls: type) -> List[Any]:
    return [layer for layer in outer._flatten_layers() if isinstance(layer, cls)]
