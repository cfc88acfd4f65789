"""The models in JAX, for one example, under `jit(vmap(grad(...)))`."""

from typing import Any, Dict, List

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import names, problems

Weights = Dict[str, jax.Array]


def _dense(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]


def _mlp(weights: Weights, x: jax.Array) -> jax.Array:
    for name in ("first", "second"):
        x = jax.nn.relu(_dense(weights, name, x))
    return x


def _cnn(weights: Weights, image: jax.Array) -> jax.Array:
    x, layout = image[None], ("NHWC", "HWIO", "NHWC")
    for name, padding in (("first", 2), ("second", 0)):
        kernel, edges = weights[f"{name}.kernel"], [(padding, padding)] * 2
        x = jax.lax.conv_general_dilated(x, kernel, (2, 2), edges, dimension_numbers=layout)
        x = jnp.tanh(x + weights[f"{name}.bias"])
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "VALID")
    return jnp.tanh(_dense(weights, "dense", x.ravel()))


def _recur(projected: jax.Array, recurrent: jax.Array, order: str) -> jax.Array:
    def step(state: Any, from_input: jax.Array) -> Any:
        output, memory = state
        gate = dict(zip(order, jnp.split(from_input + output @ recurrent, 4)))
        kept = jax.nn.sigmoid(gate["f"]) * memory
        memory = kept + jax.nn.sigmoid(gate["i"]) * jnp.tanh(gate["c"])
        output = jax.nn.sigmoid(gate["o"]) * jnp.tanh(memory)
        return (output, memory), output

    return jax.lax.scan(step, (jnp.zeros(len(recurrent)),) * 2, projected)[1]


def _lstm(weights: Weights, x: jax.Array) -> jax.Array:
    kernel, recurrent = jnp.split(weights["lstm.kernel"], 2)
    return _recur(x @ kernel + weights["lstm.bias"], recurrent, "icfo")


def _language_model(weights: Weights, ids: jax.Array) -> jax.Array:
    projected = _dense(weights, "lstm", weights["embedding"][ids])
    return _recur(projected, weights["lstm.recurrent"], "ifco")


def _transformer(weights: Weights, ids: jax.Array) -> jax.Array:
    def normalise(name: str, x: jax.Array) -> jax.Array:
        normal = jax.nn.standardize(x, epsilon=problems.NORM_EPSILON)
        return normal * weights[f"{name}.scale"] + weights[f"{name}.bias"]

    x = weights["embedding"][ids] + weights["positions"]
    for block in problems.blocks(weights):
        qkv = _dense(weights, f"{block}.qkv", x).reshape(len(x), 3, problems.HEADS, -1)
        attended = jax.nn.dot_product_attention(*qkv.swapaxes(0, 1)).reshape(x.shape)
        x = normalise(f"{block}.norm1", x + _dense(weights, f"{block}.mix", attended))
        wide = jax.nn.relu(_dense(weights, f"{block}.up", x))
        x = normalise(f"{block}.norm2", x + _dense(weights, f"{block}.down", wide))
    return x.mean(0)


_FEATURES = {
    "mlp": _mlp,
    "cnn": _cnn,
    "lstm": _lstm,
    "language_model": _language_model,
    "transformer": _transformer,
}


class _Peer:
    def __init__(self, case: str, problem: problems.Problem, device: str) -> None:
        def loss(weights: Weights, x: jax.Array, label: jax.Array) -> jax.Array:
            logits = _dense(weights, "output", _FEATURES[case](weights, x))
            return -jnp.take_along_axis(jax.nn.log_softmax(logits), label[..., None], -1).mean()

        def work(*arguments: Any) -> Weights:
            return self._reduced(jax.vmap(jax.grad(loss), (None, 0, 0))(*arguments))

        self._names = list(problem.weights)
        self._arguments = jax.device_put(tuple(problem), jax.devices(device)[0])
        self._compiled = jax.jit(work).lower(*self._arguments).compile()

    def _reduced(self, rows: Weights) -> Weights:
        return rows

    def run(self) -> Weights:
        return jax.block_until_ready(self._compiled(*self._arguments))

    def values(self, result: Weights) -> List[np.ndarray]:
        return [problems.sample(np.asarray(result[name])) for name in self._names]


class _Clipping(_Peer):
    def _reduced(self, rows: Weights) -> Weights:
        squares = sum(jnp.square(each).reshape(len(each), -1).sum(1) for each in rows.values())
        scales = jnp.minimum(1, problems.CLIP_NORM * jax.lax.rsqrt(squares))
        return {name: jnp.tensordot(scales, each, 1) for name, each in rows.items()}


VERSIONS = {"JAX": jax.__version__}
PEERS = {names.JAX: _Peer, names.JAX_CLIPPED: _Clipping}
