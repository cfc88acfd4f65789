"""The models in PyTorch under Opacus, and PyTorch's own LSTM."""

import collections
import functools
from typing import Any, Callable, Dict, List, Tuple

import numpy as np
import opacus
import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.layers import DPLSTM
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn import functional

from benchmarks import names, problems

Layout = Callable[[np.ndarray], np.ndarray]


def _device(name: str) -> torch.device:
    return torch.device("cuda" if name == "gpu" else "cpu")


def _waited(result: Any, device: torch.device) -> Any:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return result


class _Network(nn.Module):
    """Opacus' layers for a problem's weights. `parts` says where each weight's values went."""

    def __init__(self, case: str, weights: problems.Weights) -> None:
        super().__init__()
        self._weights, self._features = weights, getattr(self, f"_{case}")
        self.parts: Dict[str, List[Tuple[nn.Parameter, Layout]]] = collections.defaultdict(list)
        self.layers = nn.ModuleDict()
        for name in dict.fromkeys(key.rpartition(".")[0] or key for key in weights):
            self.layers[name.replace(".", "_")] = self._layer(name)

    def _fill(self, parameter: nn.Parameter, key: str, layout: Layout = np.asarray) -> None:
        parameter.data.copy_(torch.tensor(layout(self._weights[key])))
        self.parts[key].append((parameter, layout))

    def _layer(self, name: str) -> nn.Module:
        if name == "lstm":
            return self._recurrent_layer()
        if name in self._weights:
            layer = nn.Embedding(*self._weights[name].shape)
            self._fill(layer.weight, name)
            return layer
        kernel = self._weights.get(f"{name}.kernel")
        if kernel is None:
            layer = nn.LayerNorm(len(self._weights[f"{name}.bias"]), problems.NORM_EPSILON)
            self._fill(layer.weight, f"{name}.scale")
        elif kernel.ndim == 2:
            layer = nn.Linear(*kernel.shape)
            self._fill(layer.weight, f"{name}.kernel", np.transpose)
        else:
            layer = nn.Conv2d(*kernel.shape[2:], kernel.shape[:2], 2, 2 if name == "first" else 0)
            self._fill(layer.weight, f"{name}.kernel", lambda array: array.transpose(3, 2, 0, 1))
        self._fill(layer.bias, f"{name}.bias")
        return layer

    def _recurrent_layer(self) -> nn.Module:
        units = len(self._weights["lstm.bias"]) // 4
        layer, swap = DPLSTM(units, units, batch_first=True), problems.swap_middle_gates
        layer.bias_hh_l0.requires_grad_(False).zero_()
        if "lstm.recurrent" in self._weights:
            self._fill(layer.weight_ih_l0, "lstm.kernel", np.transpose)
            self._fill(layer.weight_hh_l0, "lstm.recurrent", np.transpose)
            self._fill(layer.bias_ih_l0, "lstm.bias")
        else:
            self._fill(layer.weight_ih_l0, "lstm.kernel", lambda array: swap(array[:units]).T)
            self._fill(layer.weight_hh_l0, "lstm.kernel", lambda array: swap(array[units:]).T)
            self._fill(layer.bias_ih_l0, "lstm.bias", swap)
        return layer

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = self.layers["output"](self._features(x))
        losses = functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
        return losses.view(len(x), -1).mean(1)

    def _mlp(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers["second"](self.layers["first"](x).relu()).relu()

    def _cnn(self, x: torch.Tensor) -> torch.Tensor:
        x = x.view(-1, 1, 28, 28)
        for name in ("first", "second"):
            x = functional.max_pool2d(self.layers[name](x).tanh(), 2, 1)
        return self.layers["dense"](x.permute(0, 2, 3, 1).flatten(1)).tanh()

    def _lstm(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers["lstm"](x)[0]

    def _language_model(self, ids: torch.Tensor) -> torch.Tensor:
        return self._lstm(self.layers["embedding"](ids))

    def _transformer(self, ids: torch.Tensor) -> torch.Tensor:
        layers = self.layers
        places = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
        x = layers["embedding"](ids) + layers["positions"](places)
        for block in problems.blocks(self._weights):
            qkv = layers[f"{block}_qkv"](x).unflatten(2, (3, problems.HEADS, -1))
            attended = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
            mixed = layers[f"{block}_mix"](attended.transpose(1, 2).flatten(2))
            x = layers[f"{block}_norm1"](x + mixed)
            wide = layers[f"{block}_up"](x).relu()
            x = layers[f"{block}_norm2"](x + layers[f"{block}_down"](wide))
        return x.mean(1)


class _PerExample:
    def __init__(self, case: str, problem: problems.Problem, device: str) -> None:
        self._device, self._weights = _device(device), problem.weights
        self._network = _Network(case, problem.weights).to(self._device)
        self._data = [torch.tensor(array, device=self._device) for array in problem[1:]]
        self._model = self._wrap(self._network)

    def _wrap(self, network: nn.Module) -> Any:
        return GradSampleModule(network, loss_reduction="sum")

    def _gradients(self) -> Dict[nn.Parameter, torch.Tensor]:
        """By parameter, with the examples on a first axis."""
        self._model(*self._data).sum().backward()
        return {each: each.grad_sample for each in self._network.parameters() if each.requires_grad}

    def run(self) -> Dict[nn.Parameter, torch.Tensor]:
        gradients = self._gradients()
        self._model.zero_grad(set_to_none=True)
        return _waited(gradients, self._device)

    def values(self, result: Dict[nn.Parameter, torch.Tensor]) -> List[np.ndarray]:
        samples = []
        for key, weight in self._weights.items():
            parts, places = self._network.parts[key], np.arange(weight.size).reshape(weight.shape)
            column_of = np.argsort(np.concatenate([layout(places).ravel() for _, layout in parts]))
            rows = torch.cat([result[parameter].flatten(1) for parameter, _ in parts], 1).cpu()
            examples, columns = np.divmod(problems.SAMPLED % rows.numel(), weight.size)
            samples.append(rows.detach().numpy()[examples, column_of[columns]])
        return samples


class _Clipping(_PerExample):
    def _gradients(self) -> Dict[nn.Parameter, torch.Tensor]:
        # What Opacus' optimizer does with them, before it adds the noise.
        rows = super()._gradients()
        norms = torch.stack([each.flatten(1).norm(dim=1) for each in rows.values()]).norm(dim=0)
        scales = (problems.CLIP_NORM / norms).clamp(max=1)
        return {key: torch.tensordot(scales, each, 1)[None] for key, each in rows.items()}


class _GhostClipping(_PerExample):
    def _wrap(self, network: nn.Module) -> Any:
        return GradSampleModuleFastGradientClipping(
            network, loss_reduction="sum", max_grad_norm=problems.CLIP_NORM
        )

    def _gradients(self) -> Dict[nn.Parameter, torch.Tensor]:
        # The two passes of Opacus' own loss wrapper, which would also need an optimizer.
        losses = self._model(*self._data)
        losses.sum().backward(retain_graph=True)
        self._network.zero_grad()
        self._model.disable_hooks()
        (self._model.get_clipping_coef() * losses).sum().backward()
        self._model.enable_hooks()
        return {each: each.grad[None] for each in self._network.parameters() if each.requires_grad}


class _Epoch(_PerExample):
    """Opacus' optimizer on Poisson batches, which are indexed at once and skip a `DataLoader`."""

    def __init__(self, case: str, problem: problems.Problem, device: str) -> None:
        super().__init__(case, problem, device)
        self._data = [torch.tensor(each, device=self._device) for each in problems.epoch(problem)]
        trained = [each for each in self._network.parameters() if each.requires_grad]
        self._optimizer = DPOptimizer(
            torch.optim.SGD(trained, problems.LEARNING_RATE / len(problem.inputs)),
            noise_multiplier=problems.NOISE_MULTIPLIER,
            max_grad_norm=problems.CLIP_NORM,
            expected_batch_size=len(problem.inputs),
            loss_reduction="sum",
        )

    def run(self) -> None:
        for _ in range(problems.EPOCH_STEPS):
            chosen = torch.rand(len(self._data[0])) < 1 / problems.EPOCH_STEPS
            if chosen.any():
                self._model(*(each[chosen] for each in self._data)).sum().backward()
                self._optimizer.step()
                self._optimizer.zero_grad(set_to_none=True)
        _waited(None, self._device)

    def values(self, result: None) -> List[np.ndarray]:
        return []


class _Layer:
    def __init__(
        self, case: str, problem: problems.Problem, device: str, projects: bool = False
    ) -> None:
        self._device = _device(device)
        kernel, bias, recurrent = problem.weights.values()
        units = len(recurrent)
        outputs = units // 2 if projects else units
        self._layer = nn.LSTM(len(kernel), units, proj_size=outputs * projects, device=self._device)
        arrays = [kernel, recurrent[:outputs], bias, 0 * bias, recurrent[:, :outputs]]
        for parameter, array in zip(self._layer.parameters(), arrays):
            parameter.data.copy_(torch.tensor(array.T))
        self._inputs, self._cotangent = (
            torch.tensor(array.swapaxes(0, 1).copy(), device=self._device)
            for array in (problem.inputs, problem.labels[..., :outputs])
        )

    def run(self) -> List[torch.Tensor]:
        outputs = self._layer(self._inputs.requires_grad_())[0]
        kernel, recurrent, bias, _, *projection = self._layer.parameters()
        sources = [self._inputs, kernel, recurrent, *projection, bias]
        gradients = torch.autograd.grad(outputs, sources, self._cotangent)
        return _waited([outputs.detach(), *gradients], self._device)

    def values(self, result: List[torch.Tensor]) -> List[np.ndarray]:
        outputs, of_inputs, *of_kernels, of_bias = (each.double().norm().item() for each in result)
        norms = [outputs, of_inputs, np.linalg.norm(of_kernels), of_bias]
        return [problems.sample(norm) for norm in norms]


VERSIONS = {"PyTorch": torch.__version__, "Opacus": opacus.__version__}
PEERS = {
    names.OPACUS: _PerExample,
    names.OPACUS_CLIPPED: _Clipping,
    names.OPACUS_GHOST: _GhostClipping,
    names.OPACUS_EPOCH: _Epoch,
    names.PYTORCH: _Layer,
    names.PYTORCH_PROJECTED: functools.partial(_Layer, projects=True),
}
