"""A proxy that gives any optimizer the gradients of `tso.gradients`."""

import functools
import inspect
from typing import Any, Callable, TypeVar, cast

from tfsafeops._adoption import redirect
from tfsafeops._backprop.gradients import check_switches
from tfsafeops._backprop.sums import has_safe_gradients
from tfsafeops._tf import callers, optimizers, tf
from tfsafeops.errors import InvalidArgumentError, SafetyWarning

_Optimizer = TypeVar("_Optimizer")
_ENTRY_POINTS = ("minimize", "compute_gradients", "get_gradients", "get_updates")
_APPLIERS = ("apply_gradients", "apply", "stateless_apply")  # all that Keras 3 has


def safe_optimizer(optimizer: _Optimizer, *, colocate: bool = True) -> _Optimizer:
    """Return a proxy of a `tf.train` or Keras optimizer whose gradients are safe.

    Wherever one of its methods would call `tf.gradients`, `tso.gradients` runs instead; a
    `GradientTape` that it uses in a graph is likewise safe from NaN and the `tmp_var` crash.
    The proxy shares all state with `optimizer`, so `isinstance`, slots and variable names do not
    change. It warns once if it is only handed gradients that were taken beyond its reach, as in
    Keras 3's `fit`.

    With `colocate=False`, the caller's own `colocate_gradients_with_ops` decides the placement.
    """
    check_switches(colocate=colocate)
    if isinstance(optimizer, _SafeOptimizer):
        optimizer = optimizer.__wrapped__
    if inspect.isclass(optimizer) or not any(
        hasattr(optimizer, name) for name in (*_ENTRY_POINTS, "apply_gradients")
    ):
        raise InvalidArgumentError(
            f"optimizer is {optimizer!r}, which is not an optimizer that computes gradients. Pass "
            "an instance, such as tf.train.AdamOptimizer() or tf.keras.optimizers.Adam(). Where "
            "other code makes the optimizer or takes the gradients, use tso.patch()."
        )
    return cast(_Optimizer, _SafeOptimizer(optimizer, colocate))


class _SafeOptimizer(optimizers.Proxy):
    def __init__(self, optimizer: Any, colocate: bool) -> None:
        super().__init__(optimizer, safe_optimizer, {"colocate": colocate})
        self._self_colocate = colocate
        self._self_took_gradients = False
        self._self_warned = False

    def _self_method(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        # The redirection spans the whole of whichever method is called first.
        colocate = self._self_colocate

        @functools.wraps(method)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            if name in _ENTRY_POINTS:
                self._self_took_gradients = True
            elif name in _APPLIERS:
                self._self_check_reach()
            with redirect.on_this_thread(colocate):
                return method(*args, **kwargs)

        return redirected

    def _self_check_reach(self) -> None:
        if tf.executing_eagerly():
            is_covered = self._self_took_gradients
        else:
            is_covered = has_safe_gradients(tf.get_default_graph())
        if not (is_covered or self._self_warned or redirect.is_on()):
            self._self_warned = True
            callers.warn(
                f"tso.safe_optimizer has no effect here: this {type(self.__wrapped__).__name__} "
                "is only handed gradients that other code took, as a GradientTape and Keras' "
                "eager fit do. Run that code under `with tso.patch():` or `tfsafeops run`.",
                SafetyWarning,
            )
