"""A proxy that makes any optimizer's steps those of DP-SGD."""

import functools
import inspect
import re
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple, TypeVar, cast

from tfsafeops._privacy import arguments, leaks, noise
from tfsafeops._privacy.calls import Clipper, is_trainable, listed
from tfsafeops._privacy.releases import Mechanism
from tfsafeops._tf import callers, optimizers, tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops.errors import (
    InvalidArgumentError,
    SafetyWarning,
    UnsupportedGraphError,
)

_Optimizer = TypeVar("_Optimizer")
_Pairs = List[Tuple[Optional[tf.Tensor], Any]]

_TRAINS = re.compile("apply|update_step|minimize|_gradients$|get_grads")
_REBUILDS = re.compile("convert_to_legacy_optimizer|clone_and_build_model|model_to_estimator")
_FOR_KERAS = "For a Keras model, compile it with the plain optimizer and call tso.fit_private."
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
            variable. The noise then scales with the list's L2 norm.
        noise_multiplier: the noise's standard deviation over `clip_norm`.
        expected_batch_size: the mean number of examples in an update, over all replicas and all
            accumulated calls.
        accumulation_steps: this many calls make one batch, one draw of noise and one update.
        seed: makes the noise repeatable, for tests. Without it, no other seed affects the noise.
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
        "clip_norm": noise.checked_clip_norm(clip_norm, multiplier > 0, tensors=True),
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
        self._self_clipper, self._self_mechanism = Clipper(clip_norm), Mechanism(*others)

    def _self_method(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @without_autograph
        @functools.wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if name == "get_config":
                _check_use_of_config()
                return method(*args, **kwargs)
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
            with leaks.checking_updates():
                return optimizers.apply(self.__wrapped__, own, variables, *args, **kwargs)

        if not flags:
            return apply(gradients)
        optimizers.build(self.__wrapped__, variables)
        return optimizers.only_if(functools.reduce(tf.logical_or, flags), apply, gradients)

    def _self_flags_of(self, pairs: _Pairs) -> List[tf.Tensor]:
        """Raise unless all gradients are this proxy's. Return what says whether they are due."""
        flags = {}
        for gradient, variable in (pair for pair in pairs if pair[0] is not None):
            releases = leaks.releases_behind(gradient)
            if not releases or any(each.mechanism is not self._self_mechanism for each in releases):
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
        if optimizers.is_given_scaled_losses(self.__wrapped__):
            raise InvalidArgumentError(
                "A LossScaleOptimizer around a private one would have it clip scaled gradients. "
                "Leave it out, or use tso.fit_private."
            )
        sums = self._self_clipper.sums(loss, var_list, args)
        variables = listed(var_list)
        trained, bounds = (
            list(filter(is_trainable, variables)),
            self._self_clipper.bounds(variables),
        )
        with tf.name_scope("private_gradients"):
            found = iter(self._self_mechanism.release(sums, trained, bounds))
        return [(next(found) if is_trainable(each) else None, each) for each in variables]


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
        try:
            return [self.minimize(loss, params)]
        except UnsupportedGraphError as error:  # `fit` leaves the sizes of its targets open
            raise type(error)(f"{error} {_FOR_KERAS}") from None


def _check_use_of_config() -> None:
    plain = "An optimizer that is made from this private optimizer's config is a plain one"
    if any(_REBUILDS.search(frame.f_code.co_name) for frame in callers.library_frames()):
        raise InvalidArgumentError(f"{plain}, and Keras is about to train with it. {_WAYS}")
    callers.warn(
        f"{plain}, as is that of a model that is saved with it and loaded again. Pass it through "
        "tso.private_optimizer before you train on private data.",
        SafetyWarning,
    )
