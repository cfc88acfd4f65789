"""Where Keras takes a layer's weights out of an `.h5` file. It has no hook for converting them."""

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


def _layers_in(outer: Any, cls: type) -> List[Any]:
    return [layer for layer in outer._flatten_layers() if isinstance(layer, cls)]
