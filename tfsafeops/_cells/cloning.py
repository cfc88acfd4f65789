"""Unbuilt copies of cells."""

import copy
import functools
import types
from typing import Any, Dict, Iterable, List, NoReturn, Optional, Set

from tfsafeops._cells.holdings import CONTAINERS, check_is_cell, holdings, owns_weights
from tfsafeops._cells.lifecycle import closure_of, lifecycle
from tfsafeops._ops.sources import VARIABLE
from tfsafeops._tf import cells as internals
from tfsafeops._tf import tf
from tfsafeops._tf.keras import keras, require_keras
from tfsafeops._tf.tensors import ancestors
from tfsafeops.errors import InvalidArgumentError

_VARIABLE_OPS = set(VARIABLE.types)


def clone_cell(cell: Any) -> Any:
    """Return an unbuilt copy of `cell`, which will create weights of its own.

    Wrapped cells and inner layers are copied too. Tensors that the cell was given, such as a
    keep probability, stay shared. `cell` may be built, and is left as it is.

    Raises:
        InvalidArgumentError: `cell` is no cell, or a copy could not have weights of its own.
    """
    require_keras("tso.clone_cell")
    check_is_cell(cell)
    return unbuilt_copy(cell)


def unbuilt_copy(
    cell: Any, names_to_keep: Iterable[Any] = (), memo: Optional[Dict[int, Any]] = None
) -> Any:
    """Copy `cell`. The copies of the layers in `names_to_keep` take over their automatic names.

    `memo` holds the copies that are made already, as in `copy.deepcopy`.
    """
    cloner = _Cloner(cell, {id(layer) for layer in names_to_keep}, {} if memo is None else memo)
    clone = cloner.copy(cell, type(cell).__name__)
    cloner.check_shared_tensors()
    return clone


class _Cloner:
    """A deep copy that leaves out what use has added, and shares what cannot own weights."""

    def __init__(self, root: Any, names_to_keep: Set[int], copies: Dict[int, Any]) -> None:
        self._root = root
        self._names_to_keep = names_to_keep
        self._copies = copies
        self._old_weights: List[Any] = []
        self._shared_tensors: Dict[str, tf.Tensor] = {}

    def copy(self, value: Any, path: str) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, CONTAINERS):
            return self._copy_container(internals.unwrapped(value), path)
        if internals.is_variable(value):
            if getattr(value, "trainable", True):
                self._refuse(f"{path} is the variable '{value.name}', which the copy would share")
            return value
        if isinstance(value, tf.Tensor):
            self._shared_tensors[path] = value
            return value
        if isinstance(value, tf.VariableScope) or internals.is_template(value):
            self._refuse(f"{path} is a {type(value).__name__}, which fixes its variables' names")
        if not any(owns_weights(part) for part in holdings(value)):
            return internals.renewed_initializer(value) or value
        if isinstance(value, (types.MethodType, types.FunctionType, functools.partial)):
            return self._copy_callable(value, path)
        if internals.is_graph_model(value):
            return self._copy_graph_model(value, path)
        return self._copy_object(value, path)

    def check_shared_tensors(self) -> None:
        weights = {weight.name.partition(":")[0] for weight in self._old_weights}
        for path, tensor in self._shared_tensors.items():
            if weights and any(op.name in weights for op in ancestors(tensor)):
                self._refuse(f"{path} was computed from the weights of the original")

    def _copy_container(self, container: Any, path: str) -> Any:
        if isinstance(container, dict):
            result = copy.copy(container)
            result.update((k, self.copy(v, f"{path}[{k!r}]")) for k, v in container.items())
            return result
        items = [self.copy(item, f"{path}[{at}]") for at, item in enumerate(container)]
        return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)

    def _copy_callable(self, function: Any, path: str) -> Any:
        if isinstance(function, types.MethodType):
            return types.MethodType(function.__func__, self.copy(function.__self__, path))
        if isinstance(function, functools.partial):
            func, args, keywords = self.copy(
                (function.func, function.args, function.keywords), path
            )
            return functools.partial(func, *args, **keywords)
        self._copies[id(function)] = function  # ends the descent into a recursive function
        slots = list(function.__closure__ or ())
        for position, value in closure_of(function).items():
            if owns_weights(value) or isinstance(value, CONTAINERS):
                slots[position] = _closure_slot(self.copy(value, path))
        defaults = self.copy(function.__defaults__, path)
        rebuilt = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, defaults, tuple(slots)
        )
        rebuilt.__kwdefaults__ = self.copy(function.__kwdefaults__, path)
        self._copies[id(function)] = rebuilt
        return rebuilt

    def _copy_graph_model(self, model: Any, path: str) -> Any:
        copy_layer = functools.partial(self.copy, path=f"{path}.layers")
        self._copies[id(model)] = keras.models.clone_model(model, clone_function=copy_layer)
        return self._copies[id(model)]

    def _copy_object(self, source: Any, path: str) -> Any:
        slotted = any(vars(cls).get("__slots__") for cls in type(source).__mro__)
        if slotted or not hasattr(source, "__dict__"):
            self._refuse(f"{path} keeps its state outside __dict__")
        if internals.is_layer(source):
            clone = internals.blank_layer(source, id(source) in self._names_to_keep)
            self._old_weights += source.weights if source.built else []
        else:
            clone = object.__new__(type(source))
        self._copies[id(source)] = clone
        noise = internals.redrawn_noise(source)
        for name, value in _state_before_use(source, clone).items():
            if name in noise:
                value = noise[name]
            else:
                self._check_constructed(source, value, f"{path}.{name}")
                self._check_cached(source, name, value, f"{path}.{name}")
                value = self.copy(value, f"{path}.{name}")
            internals.assign(clone, source, name, value)
        internals.track_like(clone, source, self._copies)
        return clone

    def _check_constructed(self, owner: Any, value: Any, path: str) -> None:
        """Refuse variables and noise from a constructor, which only running it again renews."""
        construction = lifecycle(owner).construction
        if not (construction.makes_variables or construction.makes_noise):
            return
        for item in _leaves(value):
            if construction.makes_variables and internals.is_variable(item):
                self._refuse(f"its constructor creates the variable {path}")
            if isinstance(item, tf.Tensor):
                kinds = {op.type for op in ancestors(item)}
                if construction.makes_variables and kinds & _VARIABLE_OPS:
                    self._refuse(f"its constructor computes {path} from a variable")
                if construction.makes_noise and any("Random" in kind for kind in kinds):
                    self._refuse(f"its constructor draws the random tensor {path}")

    def _check_cached(self, owner: Any, name: str, value: Any, path: str) -> None:
        """Refuse weights that a call left in an attribute whose earlier value is unknown."""
        use = lifecycle(owner).use
        changed_by_use = name in use.stores or name in use.grown
        if changed_by_use and not _is_unused(owner) and any(map(_hides_weights, _leaves(value))):
            self._refuse(f"{path} keeps the weights of an earlier call")

    def _refuse(self, cause: str) -> NoReturn:
        name = type(self._root).__name__
        raise InvalidArgumentError(
            f"{name} cannot be cloned: {cause}. Construct each cell anew from a factory, as in "
            f"tso.multi_rnn_cell(lambda: {name}(...), num_layers)."
        )


def _state_before_use(source: Any, blank: Any) -> Dict[str, Any]:
    """Return the attributes that `source` had before its first call."""
    life = lifecycle(source)
    state = internals.settings(source, blank)
    # A subclass may keep a setting of its own under a name that its base class uses too.
    own = {name for name in ("_name", "_scope") if name in life.construction.stores}
    state.update((name, vars(source)[name]) for name in own if name in vars(source))
    if _is_unused(source):
        return state
    for name, value in list(state.items()):
        initial = life.initial(name)
        # The property input_spec stores under a leading underscore.
        set_by_use = ("input_spec" if name == "_input_spec" else name) in life.use.stores
        constructed = name in life.construction.stores
        if initial is not None:
            state[name] = initial()
        elif set_by_use and not constructed:
            del state[name]
        elif _is_weights(value) and not life.construction.makes_variables:
            if set_by_use:
                state[name] = None
            elif not constructed and life.use.makes_variables:  # assigned with setattr
                del state[name]
    return state


def _is_unused(value: Any) -> bool:
    """Whether `value` is certain never to have been called."""
    if not internals.is_layer(value) or value.built:
        return False
    caller = next(cls for cls in type(value).__mro__ if "__call__" in vars(cls))
    return internals.is_stock(caller)


def _is_weights(value: Any) -> bool:
    return any(internals.is_variable(item) for item in _leaves(value))


def _hides_weights(value: Any) -> bool:
    """Whether `value` carries variables, although a copy would share it as a mere setting."""
    if owns_weights(value):
        return False
    if isinstance(value, tf.Tensor):
        return any(op.type in _VARIABLE_OPS for op in ancestors(value))
    return internals.is_stock(type(value)) and _is_weights(getattr(value, "__dict__", {}))


def _leaves(value: Any) -> List[Any]:
    if not isinstance(value, CONTAINERS):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in _leaves(item)]


def _closure_slot(value: Any) -> Any:
    closure: Any = (lambda: value).__closure__
    return closure[0]
