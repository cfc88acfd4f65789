"""What Keras and the stock cells keep in private attributes."""

from typing import Any, Dict, Hashable, List, Optional

from tfsafeops._tf import internal, tf
from tfsafeops._tf.keras import keras

_Template = internal("ops.template:Template")
_VARIABLE_TYPES = internal("ops.variables:Variable"), internal("ops.variables:PartitionedVariable")

_FRAMEWORKS = ("tensorflow", "tensorflow_core", "tf_keras", "keras")
_BASE_NAMES = ("Layer", "BaseRandomLayer", "Network", "Model", "Module", "Trackable")

# The part of a base class's state that a constructor's arguments decide.
_SETTINGS = frozenset(
    [
        "_activity_regularizer",
        "_auto_track_sub_layers",
        "_autocast",
        "_compute_dtype_object",
        "_dtype",
        "_dtype_defaulted_to_floatx",
        "_dtype_policy",
        "_dynamic",
        "_initial_weights",
        "_input_spec",
        "_keras_style",
        "_reuse",
        "_stateful",
        "_supports_masking",
        "_trainable",
        "_use_resource_variables",
        "input_spec",
        "stateful",
        "supports_masking",
    ]
)
# State that the base classes add after construction.
_LATE_STATE = frozenset(
    [
        "_always_reuse_variable_scope",
        "_build_input_shape",
        "_build_shapes_dict",
        "_dropout_mask_cache",
        "_last_zero_state",
        "_obj_reference_counts_dict",
        "_recurrent_dropout_mask_cache",
        "rnncell_scope",
    ]
)
_VARIATIONAL_NOISE = ("_recurrent_input_noise", "_recurrent_state_noise", "_recurrent_output_noise")


def is_stock(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _FRAMEWORKS


def is_base(cls: type) -> bool:
    """Whether `cls` is one of the framework's roots, whose state `blank_layer` renews."""
    return is_stock(cls) and cls.__name__ in _BASE_NAMES + ("RNNCell", "AutoTrackable")


def is_layer(value: Any) -> bool:
    """Whether `value` is a layer whose base class was initialised, which old cells often omit."""
    return any(
        is_stock(cls) and cls.__name__ == "Layer" for cls in type(value).__mro__
    ) and "_trainable_weights" in vars(value)


def is_graph_model(value: Any) -> bool:
    """Whether `value` is a `Sequential` or a functional model."""
    return isinstance(value, keras.Sequential) or (
        isinstance(value, keras.Model) and value._is_graph_network
    )


def is_template(value: Any) -> bool:
    return isinstance(value, _Template)


def is_variable(value: Any) -> bool:
    return isinstance(value, _VARIABLE_TYPES)


def ignores_variable_scopes(layer: Any) -> bool:
    """Whether `layer` is one of Keras', whose weights `reuse=True` does not find again."""
    return is_layer(layer) and getattr(layer, "_keras_style", True)


def unwrapped(container: Any) -> Any:
    """Return the plain list, tuple or dict that Keras wrapped to track its items."""
    if isinstance(container, list) and is_stock(type(container)):
        return list(container)
    return getattr(container, "__wrapped__", container)


def blank_layer(source: Any, keep_name: bool) -> Any:
    """Return an unbuilt instance of `source`'s class that has only its base class's state."""
    blank = object.__new__(type(source))
    base: Any = next(c for c in type(source).__mro__ if is_stock(c) and c.__name__ in _BASE_NAMES)
    if hasattr(source, "_base_name"):
        named = source._name == source._base_name
    else:
        named = not _has_automatic_name(source)
    base.__init__(blank, name=source._name if named or keep_name else None)
    if hasattr(source, "_base_name"):
        blank._base_name = source._base_name
    if hasattr(source, "_random_generator"):
        generator = source._random_generator
        vars(blank)["_random_generator"] = type(generator)(generator._seed, generator._rng_type)
    if hasattr(blank, "_create_non_trackable_mask_cache"):
        blank._create_non_trackable_mask_cache()
    return blank


def _has_automatic_name(layer: Any) -> bool:
    stem = type(layer).__name__.lower().replace("_", "")
    spelled = layer._name.rstrip("0123456789").replace("_", "")
    return spelled in (stem.rstrip("0123456789"), stem, f"private{stem}")


def settings(source: Any, blank: Any) -> Dict[str, Any]:
    """Return the attributes of `source` that are not bookkeeping, which `blank` has afresh."""
    return {
        name: value
        for name, value in vars(source).items()
        if name in _SETTINGS
        or not (name in vars(blank) or name in _LATE_STATE or name.startswith("_self_"))
    }


def assign(clone: Any, source: Any, name: str, value: Any) -> None:
    """Set an attribute, and let Keras track it only if it tracked `source`'s."""
    if name in _dependencies(source):
        setattr(clone, name, value)
    else:
        vars(clone)[name] = value


def _dependencies(value: Any) -> Dict[str, Any]:
    return vars(value).get("_self_unconditional_dependency_names", {})


def track_like(clone: Any, source: Any, copies: Dict[int, Any]) -> None:
    """Give `clone` the edges that object-based checkpoints follow from `source`."""
    for name, child in _dependencies(source).items():
        if is_layer(child) and id(child) in copies and name not in _dependencies(clone):
            clone._track_trackable(copies[id(child)], name=name)


def renewed_initializer(value: Any) -> Optional[Any]:
    """Return a new initializer if `value` is one that repeats its numbers in every call."""
    if isinstance(value, keras.initializers.Initializer) and hasattr(value, "_random_generator"):
        return type(value).from_config(value.get_config())
    return None


def redrawn_noise(cell: Any) -> Dict[str, Any]:
    """Return new noise for a variational `DropoutWrapper`, which draws it on construction."""
    wrapper = tf.nn.rnn_cell.DropoutWrapper
    if not (isinstance(cell, wrapper) and cell._variational_recurrent):
        return {}
    twin = wrapper(
        cell.wrapped_cell,
        input_keep_prob=cell._input_keep_prob,
        variational_recurrent=True,
        input_size=cell._input_size,
        dtype=tf.nest.flatten(cell._recurrent_state_noise)[0].dtype,
        seed=cell._seed,
    )
    return {name: getattr(twin, name) for name in _VARIATIONAL_NOISE}


def weight_identities(cell: Any) -> List[Hashable]:
    """Return keys that `cell` has in common with itself and its copies, and with no other cell."""
    keys: List[Hashable] = [id(cell)]
    if is_layer(cell):
        keys.append(id(cell._trainable_weights))  # copy.copy shares the list
        if cell.built and cell.trainable_weights:  # copy.deepcopy shares the variables
            keys.append(tuple(id(weight) for weight in cell.trainable_weights))
    return keys
