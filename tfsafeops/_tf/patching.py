"""The places where TensorFlow builds gradients, sessions and loops, and how to wrap them."""

import contextlib
import functools
import operator
import sys
from typing import Any, Callable, Iterator, List, Tuple

import wrapt

from tfsafeops._tf import VERSION, internal, private, tf

Site = Tuple[Any, str]  # an owner and the name of its function
Wrapper = Callable[[Callable[..., Any], tuple, dict], Any]  # takes the original and its arguments

# Every alias of `tf.gradients` ends here, and so does the gradient of a v2 loop.
GRADIENTS = internal("ops.gradients_util"), "_GradientsHelper"
TAPE = internal("eager.imperative_grad"), "imperative_grad"
SESSION = internal("client.session:BaseSession"), "__init__"
MAP_FN = internal("ops.map_fn"), "map_fn"
SCAN = internal("ops.functional_ops"), "scan"
RECOMPUTE_GRAD = internal("ops.custom_gradient"), "recompute_grad"
_rnn = internal("ops.rnn")
DYNAMIC_RNN = _rnn, "dynamic_rnn"  # the bidirectional functions call it too
BIDIRECTIONAL = [(_rnn, "bidirectional_dynamic_rnn"), (_rnn, "static_bidirectional_rnn")]

# By the name of a class of Keras 2: its module in recent versions, and its public namespace.
_KERAS_2_HOMES = {
    "RNNCell": ("legacy_cells", "nn.rnn_cell"),
    "MultiRNNCell": ("legacy_cells", "nn.rnn_cell"),
    "StackedRNNCells": ("stacked_rnn_cells", "keras.layers"),
}
_PUBLIC_ARGUMENTS = 9  # of tf.gradients; the helper's tenth is src_graph


def differentiates_function_body(args: tuple, kwargs: dict) -> bool:
    """Whether a call at `GRADIENTS` comes from TensorFlow itself, not `tf.gradients`."""
    return len(args) > _PUBLIC_ARGUMENTS or "src_graph" in kwargs


def default_session_config() -> tf.ConfigProto:
    """What a session uses when it is given no config."""
    return internal("eager.context:context")().config


@contextlib.contextmanager
def wrapped(site: Site, wrapper: Wrapper, *, exported: bool = False) -> Iterator[None]:
    """Wrap the function at `site`; if it is `exported`, in all of TensorFlow's namespaces."""
    owner, name = site
    stock = private(owner, name)
    active = True

    # A plain function, because AutoGraph logs a warning whenever it meets one of wrapt's.
    @functools.wraps(stock)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        # A reference taken inside the scope may outlive it.
        return wrapper(stock, args, kwargs) if active else stock(*args, **kwargs)

    def rebind(old: Any, new: Any) -> None:
        for holder in [owner] + (_modules_holding(name, old) if exported else []):
            setattr(holder, name, new)

    try:
        rebind(stock, replacement)
        yield
    finally:
        active = False
        rebind(replacement, stock)


@contextlib.contextmanager
def wrapped_in_keras_2(class_name: str, method: str, wrapper: Wrapper) -> Iterator[None]:
    """Wrap a method from the moment when Keras 2 is loaded, which may be never.

    Asking `tf.keras` for the class would choose the Keras, which a program may not have done yet.
    """
    module_name, namespace = _KERAS_2_HOMES[class_name]
    active = True
    with contextlib.ExitStack() as scopes:

        def wrap(module: Any) -> None:
            if active:
                scopes.enter_context(wrapped((getattr(module, class_name), method), wrapper))

        if VERSION < (2, 15):  # there is no choice
            wrap(operator.attrgetter(namespace)(tf))
        else:
            for package in ["tf_keras"] + ["keras"] * (VERSION < (2, 16)):
                wrapt.register_post_import_hook(wrap, f"{package}.src.layers.rnn.{module_name}")
        try:
            yield
        finally:
            active = False


def _modules_holding(name: str, value: Any) -> List[Any]:
    return [
        module
        for module_name, module in list(sys.modules.items())
        if module_name.partition(".")[0] in ("tensorflow", "tensorflow_core")
        and getattr(module, "__dict__", {}).get(name) is value
    ]
