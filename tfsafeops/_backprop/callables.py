"""`ys` as a function of `args`, which lets eager code ask for gradients."""

import inspect
import weakref
from typing import Any, Callable, Dict, Hashable, List

from tfsafeops._tf import functional, tensors, tf, tracing
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.op_gradients import as_list
from tfsafeops._tf.tensors import backing_variable
from tfsafeops.errors import InvalidArgumentError

# Given the losses, xs and one more argument that may be tensors, it builds the results.
Build = Callable[[Any, Any, Any], Any]

# By the id of the function, or of a method's object, for as long as that lives.
_TRACED: Dict[int, Dict[Hashable, Any]] = {}


def with_losses(
    build: Build, settings: Hashable, ys: Any, args: Any, xs: Any, more: Any = None
) -> Any:
    """Return `build(ys(*args), xs, more)`. Eager calls with equal `settings` share their traces."""
    if not is_traced(ys, args):
        return build(ys(*args) if callable(ys) else ys, xs, more)
    places = _places_in(args, xs)
    is_list = isinstance(xs, (list, tuple))
    identities = [at or id(x) for x, at in zip(as_list(xs), places)]
    owner = ys.__self__ if inspect.ismethod(ys) else ys
    key = (getattr(ys, "__func__", None), settings, is_list, *identities)
    if id(owner) not in _TRACED:
        weakref.finalize(owner, _TRACED.pop, id(owner))
        _TRACED[id(owner)] = {}
    traced = _TRACED[id(owner)]
    if key not in traced:
        find = weakref.WeakMethod(ys) if inspect.ismethod(ys) else weakref.ref(ys)
        traced[key] = functional.relaxed_function(_step(build, find, xs, places))
    return traced[key](tuple(args), tf.nest.map_structure(backing_variable, more))


def traced_once(build: Build, ys: Any, args: Any, xs: Any) -> Any:
    """Do as `with_losses` does, for a `build` whose result is no tensor. Nothing runs."""
    if not is_traced(ys, args):
        return with_losses(build, None, ys, args, xs)
    found: List[Any] = []
    step = _step(lambda *given: found.append(build(*given)), lambda: ys, xs, _places_in(args, xs))
    tf.function(step).get_concrete_function(tuple(args), None)
    return found[-1]


def is_traced(ys: Any, args: Any) -> bool:
    if not isinstance(args, (tuple, list)):
        raise InvalidArgumentError(
            f"args is a {type(args).__name__}. Pass a tuple of the arguments of ys, such as "
            "args=(batch,)."
        )
    if args and not callable(ys):
        raise InvalidArgumentError(
            "args is given, but ys is no function to call with it. Pass the function that "
            "computes the losses, or leave args out."
        )
    if not args and _needs_arguments(ys):
        raise InvalidArgumentError(
            f"ys is the function {ys.__name__}, which takes arguments. Pass them as args=(batch,)."
        )
    return callable(ys) and tf.executing_eagerly()


def _needs_arguments(ys: Any) -> bool:
    """A decorator may supply them itself."""
    if not (inspect.isfunction(ys) or inspect.ismethod(ys)) or hasattr(ys, "__wrapped__"):
        return False
    try:
        inspect.signature(ys).bind()
    except TypeError:
        return True
    return False


def _step(build: Build, find: Callable[[], Any], xs: Any, places: List[Any]) -> Callable:
    is_list = isinstance(xs, (list, tuple))
    held = [None if at else x for x, at in zip(as_list(xs), places)]

    @without_autograph
    def step(args: Any, more: Any) -> Any:
        leaves = tf.nest.flatten(args)
        for same in places:  # one tensor in several places stays one
            for at in same:
                leaves[at] = leaves[same[0]]
        targets = [leaves[at[0]] if at else x for x, at in zip(held, places)]
        losses = tracing.with_autograph(_call)(find(), tf.nest.pack_sequence_as(args, leaves))
        return build(losses, targets if is_list else targets[0], more)

    return step


def _call(function: Callable[..., Any], args: Any) -> Any:
    """AutoGraph converts this and what it calls. Given a decorated `function`, it would edit it."""
    return function(*args)


def _places_in(args: Any, xs: Any) -> List[Any]:
    """An `x` that is one of the tensors in `args` stands for that argument, in every call."""
    leaves = [(at, leaf) for at, leaf in enumerate(tf.nest.flatten(args)) if tensors.is_eager(leaf)]
    return [tuple(at for at, leaf in leaves if leaf is x) for x in as_list(xs)]
