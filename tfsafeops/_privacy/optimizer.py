"""A proxy that makes any optimizer's steps those of DP-SGD."""

import copy
import functools
import inspect
import re
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple, TypeVar, cast

from tfsafeops._per_example.clipping import clipping_rule
from tfsafeops._privacy import arguments
from tfsafeops._privacy.calls import Clipper, is_trainable, listed
from tfsafeops._privacy.releases import Releases, checking_updates, releases_behind
from tfsafeops._tf import callers, living, optimizers, tensors, tf, xla
from tfsafeops._tf.autograph import without_autograph
from tfsafeops.errors import (
    InvalidArgumentError,
    SafetyWarning,
)

_Optimizer = TypeVar("_Optimizer")
_Pairs = List[Tuple[Optional[tf.Tensor], Any]]

_TRAINS = re.compile("apply|update_step|minimize|_gradients$|get_grads")
# No optimizer takes this argument, so nothing makes a plain one of a private one's config unasked.
_PRIVATE_CONFIG = "was_private__load_with_compile_False_and_call_tso_private_optimizer_again"
_DROPPED = (
    "Some examples' gradients are not finite, and count as zero in this private step. Read how "
    "many from the optimizer's not_finite, and find the cause with tso.gradients(..., "
    "check_numerics=True)."
)
_FOR_KERAS = "For a Keras model, compile it with the plain optimizer and call tso.fit_private."
_NOT_IN_FIT = (
    "Keras' own training step, as in fit and train_on_batch, cannot be private: epsilon holds only "
    f"for Poisson batches, and a model saves its metrics without noise. {_FOR_KERAS}"
)
_WAYS = f"Call its minimize, or apply what its compute_gradients returns. {_FOR_KERAS}"


def private_optimizer(
    optimizer: _Optimizer,
    *,
    clip_norm: Any,
    noise_multiplier: float,
    expected_batch_size: float,
    accumulation_steps: int = 1,
    seed: Optional[int] = None,
) -> _Optimizer:
    """Return a proxy of a `tf.train` or Keras optimizer that takes the steps of DP-SGD.

    Its gradient is (the sum of the examples' clipped gradients + Gaussian noise) divided by
    `expected_batch_size`. Give `minimize` or `compute_gradients` a scalar loss or one for each
    example; in eager mode, a function that computes it, and `args=`. The proxy applies no gradients
    but its own, and what is computed from these.

    Args:
        clip_norm: the largest L2 norm of an example's gradient, or a list with one bound for each
            variable. The noise then scales with the list's L2 norm. "auto" divides each gradient
            by its norm plus 0.01.
        noise_multiplier: the noise's standard deviation over `clip_norm`.
        expected_batch_size: the mean number of examples in an update, over all replicas and all
            accumulated calls.
        accumulation_steps: this many calls make one batch, one draw of noise and one update.
        seed: makes the noise and the model's own random numbers repeatable, for tests. Without it,
            no other seed affects them.
    """
    if is_private(optimizer):
        raise InvalidArgumentError("optimizer is private already. Pass the plain optimizer.")
    if isinstance(optimizer, optimizers.Proxy):  # a safe one, and these gradients are safe anyway
        optimizer = optimizer.__wrapped__
    if inspect.isclass(optimizer) or not hasattr(optimizer, "apply_gradients"):
        raise InvalidArgumentError(
            f"optimizer is {optimizer!r}. Pass an instance, such as tf.train.AdamOptimizer() or "
            "tf.keras.optimizers.Adam()."
        )
    multiplier = arguments.number("noise_multiplier", noise_multiplier, zero=True)
    settings = {
        "clip_norm": copy.copy(clip_norm) if isinstance(clip_norm, list) else clip_norm,
        "noise_multiplier": multiplier,
        "expected_batch_size": arguments.number("expected_batch_size", expected_batch_size),
        "accumulation_steps": arguments.whole_number("accumulation_steps", accumulation_steps),
        "seed": arguments.checked_seed(seed),
    }
    proxy = _TrainOptimizer if isinstance(optimizer, tf.train.Optimizer) else _KerasOptimizer
    return cast(_Optimizer, proxy(optimizer, settings))


def is_private(optimizer: Any) -> bool:
    while isinstance(optimizer, optimizers.Proxy) and not isinstance(optimizer, _PrivateOptimizer):
        optimizer = optimizer.__wrapped__
    return isinstance(optimizer, _PrivateOptimizer)


class _PrivateOptimizer(optimizers.Proxy):
    def __init__(self, optimizer: Any, settings: Dict[str, Any]) -> None:
        super().__init__(optimizer, private_optimizer, settings)
        clip_norm, *others = settings.values()
        rule = clipping_rule(clip_norm, finite=settings["noise_multiplier"] > 0)
        self._self_releases = Releases(*others)
        self._self_clipper = Clipper(rule, self._self_releases)
        self._self_not_finite: Optional[tf.Tensor] = None
        self._self_has_warned = False

    @property
    def not_finite(self) -> Optional[tf.Tensor]:
        """How many examples the last call dropped as not finite. This figure has no noise."""
        return self._self_not_finite

    def _self_method(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @without_autograph
        @functools.wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if name == "get_config":
                callers.warn(
                    "An optimizer that is made from a private one's config is a plain one, so "
                    "Keras will refuse it. Load a model that is saved with it with compile=False.",
                    SafetyWarning,
                )
                return {**method(*args, **kwargs), _PRIVATE_CONFIG: True}
            raise InvalidArgumentError(
                f"A private optimizer's {name} would train without clipping or noise. {_WAYS}"
            )

        return guarded if name == "get_config" or _TRAINS.search(name) else method

    @without_autograph
    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        flags = self._self_flags_of(pairs)

        def apply(own: List[Any]) -> Any:
            with checking_updates(own):
                return optimizers.apply(self.__wrapped__, own, variables, *args, **kwargs)

        if not flags:
            return apply(gradients)
        optimizers.build(self.__wrapped__, variables)
        return optimizers.only_if(functools.reduce(tf.logical_or, flags), apply, gradients)

    def _self_flags_of(self, pairs: _Pairs) -> List[tf.Tensor]:
        """Raise unless all gradients are this proxy's. Return what says whether they are due."""
        flags = {}
        for gradient, variable in (pair for pair in pairs if pair[0] is not None):
            releases = releases_behind(gradient)
            if not releases or any(each.source is not self._self_releases for each in releases):
                raise InvalidArgumentError(
                    f"The gradient for '{variable.name}' is not made of this private optimizer's "
                    "own gradients alone, so it would train without clipping or noise, as those "
                    f"of tf.gradients, a GradientTape and Keras' own fit do. {_WAYS}"
                )
            flags.update({id(each): each.is_due for each in releases if each.is_due is not None})
        return list(flags.values())

    def _self_gradients(self, loss: Any, var_list: Any, grad_loss: Any, args: Any) -> _Pairs:
        if grad_loss is not None:
            raise InvalidArgumentError(
                "A private optimizer takes no grad_loss. Multiply the examples' losses by it."
            )
        self._self_check_caller(loss)
        sums, dropped = self._self_clipper.sums(loss, var_list, args)
        variables = listed(var_list)
        trained = list(filter(is_trainable, variables))
        with tf.name_scope("private_gradients"):
            with tf.control_dependencies(self._self_report(dropped)):
                sums[0] = tf.identity(sums[0])
            bound = self._self_clipper.rule(variables).sensitivity
            found = iter(self._self_releases.release(sums, trained, bound))
        return [(next(found) if is_trainable(each) else None, each) for each in variables]

    def _self_check_caller(self, loss: Any) -> None:
        def is_this(held: Any) -> bool:
            while held is not self and isinstance(held, optimizers.Proxy):
                held = held.__wrapped__
            return held is self

        # The search is too slow for each eager step.
        is_known = tf.executing_eagerly() and self._self_not_finite is not None
        holders = [] if is_known else living.holders_of(is_this)
        if optimizers.is_given_scaled_losses(self.__wrapped__, holders):
            raise InvalidArgumentError(
                "A LossScaleOptimizer around a private one would have it clip scaled gradients. "
                "Leave it out, or use tso.fit_private."
            )
        if any(optimizers.is_fitting(each, loss) for each in holders):
            raise InvalidArgumentError(_NOT_IN_FIT)

    def _self_report(self, dropped: tf.Tensor) -> List[tf.Operation]:
        """Tell of the first examples that are dropped. In a graph, return the op that does."""
        self._self_not_finite = dropped
        if tensors.is_eager(dropped):
            if dropped and not self._self_has_warned:
                self._self_has_warned = True
                callers.warn(_DROPPED, SafetyWarning)
            return []
        if xla.is_compiling():  # which cannot print
            return []

        def tell() -> tf.Tensor:
            return tf.raw_ops.Print(input=dropped, data=[dropped], message=_DROPPED, first_n=1)

        return [tf.cond(dropped > 0, tell, lambda: dropped).op]


class _TrainOptimizer(_PrivateOptimizer):
    """The options for the order and the placement of stock gradient ops have nothing to act on."""

    @without_autograph
    def compute_gradients(
        self,
        loss: Any,
        var_list: Any = None,
        gate_gradients: Any = None,
        aggregation_method: Any = None,
        colocate_gradients_with_ops: Any = None,
        grad_loss: Any = None,
        *,
        args: Sequence[Any] = (),
    ) -> _Pairs:
        return self._self_gradients(loss, var_list, grad_loss, args)

    @without_autograph
    def minimize(
        self,
        loss: Any,
        global_step: Any = None,
        var_list: Any = None,
        gate_gradients: Any = None,
        aggregation_method: Any = None,
        colocate_gradients_with_ops: Any = None,
        name: Optional[str] = None,
        grad_loss: Any = None,
        *,
        args: Sequence[Any] = (),
    ) -> Any:
        pairs = self._self_gradients(loss, var_list, grad_loss, args)
        return self.apply_gradients(pairs, global_step=global_step, name=name)


class _KerasOptimizer(_PrivateOptimizer):
    """A `tape` is not needed, since the gradients come from the loss's graph."""

    @without_autograph
    def compute_gradients(
        self,
        loss: Any,
        var_list: Any,
        tape: Any = None,
        *,
        grad_loss: Any = None,
        args: Sequence[Any] = (),
    ) -> _Pairs:
        return self._self_gradients(loss, var_list, grad_loss, args)

    @without_autograph
    def minimize(self, loss: Any, var_list: Any, tape: Any = None, **options: Any) -> Any:
        options.pop("name", None)
        return self.apply_gradients(self.compute_gradients(loss, var_list, **options))

    @without_autograph
    def get_gradients(self, loss: Any, params: Any) -> List[Optional[tf.Tensor]]:
        return [gradient for gradient, _ in self.compute_gradients(loss, params)]

    @without_autograph
    def get_updates(self, loss: Any, params: Any) -> List[Any]:
        raise InvalidArgumentError(_NOT_IN_FIT)
