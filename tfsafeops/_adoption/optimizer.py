"""A proxy that gives any optimizer the gradients of `tso.gradients`."""

import copy
import functools
import inspect
from typing import Any, TypeVar, cast

import wrapt

from tfsafeops._adoption import redirect
from tfsafeops.errors import InvalidArgumentError

_Optimizer = TypeVar("_Optimizer")
_ENTRY_POINTS = ("minimize", "compute_gradients", "get_gradients", "get_updates")


def safe_optimizer(optimizer: _Optimizer, *, colocate: bool = True) -> _Optimizer:
    """Return a proxy of a `tf.train` or Keras optimizer whose gradients are safe.

    Wherever one of its methods would call `tf.gradients`, `tso.gradients` runs instead; a
    `GradientTape` that it uses gets the same safe sums. The proxy shares all state with
    `optimizer`, so `isinstance`, slots and variable names do not change.

    With `colocate=False`, the caller's own `colocate_gradients_with_ops` decides the placement.
    """
    redirect.check_colocate(colocate)
    if isinstance(optimizer, _SafeOptimizer):
        optimizer = optimizer.__wrapped__
    if inspect.isclass(optimizer) or not any(hasattr(optimizer, n) for n in _ENTRY_POINTS):
        raise InvalidArgumentError(
            f"optimizer is {optimizer!r}, which is not an optimizer that computes gradients. Pass "
            "an instance, such as tf.train.AdamOptimizer() or tf.keras.optimizers.Adam(). Where "
            "other code makes the optimizer or takes the gradients, use tso.patch()."
        )
    return cast(_Optimizer, _SafeOptimizer(optimizer, colocate))


class _SafeOptimizer(wrapt.ObjectProxy):
    def __init__(self, optimizer: Any, colocate: bool) -> None:
        super().__init__(optimizer)
        self._self_colocate = colocate

    def __getattr__(self, name: str) -> Any:
        # A method's `self` is the inner object, so its own calls skip the proxy. The redirection
        # therefore spans the whole of whichever method is called first.
        method = super().__getattr__(name)
        if not inspect.ismethod(method):
            return method
        colocate = self._self_colocate

        @functools.wraps(method)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            with redirect.on_this_thread(colocate):
                return method(*args, **kwargs)

        return redirected

    def __copy__(self) -> "_SafeOptimizer":
        return _SafeOptimizer(copy.copy(self.__wrapped__), self._self_colocate)

    def __deepcopy__(self, memo: dict) -> "_SafeOptimizer":
        return _SafeOptimizer(copy.deepcopy(self.__wrapped__, memo), self._self_colocate)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickles name only the public function, so that they outlive this class.
        restore = functools.partial(safe_optimizer, colocate=self._self_colocate)
        return restore, (self.__wrapped__,)
