"""A step of Opacus on Hugging Face's PyTorch versions of the real architectures."""

import time
from typing import Any, Dict

import torch
import transformers
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from torch.nn import functional

from benchmarks import names, problems


def _network(case: str, size: Dict[str, int]) -> torch.nn.Module:
    classes = {"num_labels": problems.CLASSES}
    if case == "gpt2":
        config = transformers.GPT2Config(n_layer=size["layers"], use_cache=False)
        return transformers.GPT2LMHeadModel(config)
    if case == "bert":
        config = transformers.BertConfig(num_hidden_layers=size["layers"], **classes)
        return transformers.BertForSequenceClassification(config)
    # The default configurations are MobileNetV2 at width 1, ResNet50 and ConvNeXt-Tiny.
    kind = {"mobilenet_v2": "mobilenet_v2", "resnet50": "resnet", "convnext": "convnext"}[case]
    config = transformers.AutoConfig.for_model(kind, **classes)
    return transformers.AutoModelForImageClassification.from_config(config)


class _Step:
    """Opacus' hooks, which form each example's gradient."""

    _Optimizer: Any = DPOptimizer

    def __init__(self, case: str, size: Dict[str, int], device: str) -> None:
        self._device = torch.device("cuda" if device == "gpu" else "cpu")
        network = _network(case, size).to(self._device).train()
        norms = [each for each in network.modules() if isinstance(each, torch.nn.BatchNorm2d)]
        for each in norms:
            each.requires_grad_(False).eval()
        self._inputs, self._labels = (
            torch.tensor(array, device=self._device)
            for array in problems.architecture_batch(**size)
        )
        self._case, start = case, time.perf_counter()
        self._model = self._wrap(network)
        self._optimizer = self._Optimizer(
            torch.optim.SGD(
                [p for p in network.parameters() if p.requires_grad], problems.LEARNING_RATE
            ),
            noise_multiplier=problems.NOISE_MULTIPLIER,
            max_grad_norm=problems.CLIP_NORM,
            expected_batch_size=size["batch"],
            loss_reduction="sum",
        )
        self.run()
        self.first_seconds = time.perf_counter() - start

    def run(self) -> float:
        start = time.perf_counter()
        self._backward(self._losses())
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=True)
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def _wrap(self, network: torch.nn.Module) -> Any:
        return GradSampleModule(network, loss_reduction="sum")

    def _backward(self, losses: torch.Tensor) -> None:
        losses.sum().backward()

    def _losses(self) -> torch.Tensor:
        x = self._inputs
        if x.is_floating_point():
            logits = self._model(x.permute(0, 3, 1, 2)).logits
            return functional.cross_entropy(logits, self._labels, reduction="none")
        # Opacus needs a row of positions and types for each example.
        places = torch.arange(x.shape[1], device=x.device).repeat(len(x), 1)
        types = {"token_type_ids": torch.zeros_like(x)} if self._case == "bert" else {}
        logits = self._model(
            x, attention_mask=torch.ones_like(x), position_ids=places, **types
        ).logits
        if self._case == "bert":
            return functional.cross_entropy(logits, self._labels, reduction="none")
        losses = functional.cross_entropy(
            logits[:, :-1].flatten(0, 1), x[:, 1:].flatten(), reduction="none"
        )
        return losses.view(len(x), -1).mean(1)


class _GhostStep(_Step):
    """The two backward passes of Opacus' own loss wrapper."""

    _Optimizer = DPOptimizerFastGradientClipping

    def _wrap(self, network: torch.nn.Module) -> Any:
        return GradSampleModuleFastGradientClipping(
            network, loss_reduction="sum", max_grad_norm=problems.CLIP_NORM
        )

    def _backward(self, losses: torch.Tensor) -> None:
        losses.sum().backward(retain_graph=True)
        self._optimizer.zero_grad()
        self._model.disable_hooks()
        (self._model.get_clipping_coef() * losses).sum().backward()
        self._model.enable_hooks()


PEERS = {names.OPACUS_STEP: _Step, names.OPACUS_GHOST_STEP: _GhostStep}
