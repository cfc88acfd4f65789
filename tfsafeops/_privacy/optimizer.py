"""A proxy that makes any optimizer's steps those of DP-SGD."""

import functools
import inspect
import re
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple, TypeVar, cast

from tfsafeops._per_example import arguments as per_example_arguments
from tfsafeops._per_example import callables
from tfsafeops._privacy import arguments, leaks, noise
from tfsafeops._privacy.mechanism import Mechanism, replica_device
from tfsafeops._privacy.sums import clipped_sums
from tfsafeops._tf import callers, optimizers, tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.tensors import backing_variable
from tfsafeops.errors import (
    FallbackWarning,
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
        self._self_clip_norm, *others = settings.values()
        self._self_mechanism = Mechanism(*others)
        self._self_closures_traced = 0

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
        if callables.is_traced(loss, args):
            sums = self._self_sums_eagerly(loss, var_list, args)
        else:
            sums = self._self_sums(loss(*args) if callable(loss) else loss, var_list)
        variables = _listed(var_list)
        trained = list(filter(_is_trainable, variables))
        clip_norm = self._self_bounds(variables)
        with tf.name_scope("private_gradients"):
            found = iter(self._self_mechanism.release(sums, trained, clip_norm))
        return [(next(found) if _is_trainable(each) else None, each) for each in variables]

    def _self_sums(self, loss: Any, var_list: Any) -> List[tf.Tensor]:
        variables = _listed(var_list)
        trained = list(filter(_is_trainable, variables))
        if not trained and not tf.executing_eagerly():
            raise InvalidArgumentError(
                "There are no variables to train. Build the model first, or pass them as var_list."
            )
        return clipped_sums(loss, trained, self._self_bounds(variables))

    def _self_sums_eagerly(self, loss: Any, var_list: Any, args: Any) -> List[tf.Tensor]:
        if var_list is None:
            raise InvalidArgumentError("In eager mode, pass the variables to train as var_list.")
        variables = _listed(var_list)
        if variables and any(
            getattr(each, "shape", ())[:1] == (0,) for each in tf.nest.flatten(args)
        ):
            trained = map(backing_variable, filter(_is_trainable, variables))
            return [tf.zeros(each.shape, each.dtype) for each in trained]
        if not args:
            loss = self._self_anew(loss)
        build = without_autograph(lambda losses, *_: self._self_sums(losses, var_list))
        settings = (self._self_mechanism, replica_device(), *map(id, variables))
        return callables.with_losses(build, settings, loss, args, [])

    def _self_anew(self, loss: Callable[[], Any]) -> Callable[[], Any]:
        """A function without arguments finds its batch elsewhere, so no trace of it stays right."""
        self._self_closures_traced += 1
        if self._self_closures_traced == 2:
            callers.warn(
                "The loss is traced anew in each step, which is slow. Have it take the batch, and "
                "pass args=(batch,); or make this call in a tf.function.",
                FallbackWarning,
            )
        return lambda: loss()

    def _self_bounds(self, variables: Sequence[Any]) -> Any:
        clip_norm = self._self_clip_norm
        if not isinstance(clip_norm, list):
            return clip_norm
        per_example_arguments.check_number_of_bounds(clip_norm, len(variables))
        return [bound for bound, each in zip(clip_norm, variables) if _is_trainable(each)]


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


def _listed(var_list: Any) -> List[Any]:
    if var_list is None:
        resources = tf.get_collection(tf.GraphKeys.TRAINABLE_RESOURCE_VARIABLES)
        return [*tf.trainable_variables(), *resources]
    return tf.nest.flatten(var_list() if callable(var_list) else var_list)


def _is_trainable(variable: Any) -> bool:
    """A step counter that was left trainable gets no gradient, as from any optimizer."""
    dtype = getattr(backing_variable(variable), "dtype", None)
    return not (isinstance(dtype, tf.DType) and (dtype.is_integer or dtype.is_bool))


def _check_use_of_config() -> None:
    plain = "An optimizer that is made from this private optimizer's config is a plain one"
    if any(_REBUILDS.search(frame.f_code.co_name) for frame in callers.library_frames()):
        raise InvalidArgumentError(f"{plain}, and Keras is about to train with it. {_WAYS}")
    callers.warn(
        f"{plain}, as is that of a model that is saved with it and loaded again. Pass it through "
        "tso.private_optimizer before you train on private data.",
        SafetyWarning,
    )
