"""Does with Opacus what examples/transformer.py does: the same model, data, epsilon and settings.

    python -m benchmarks.peers.opacus_transformer

It takes Opacus' ghost clipping, which forms no example's gradient, and its tightest accountant.
"""

import time

import numpy as np
import opacus
import torch
import transformers
from opacus.utils.batch_memory_manager import BatchMemoryManager

from examples import docstrings
from examples import transformer as example


def main() -> None:
    given = example.options()
    (x, y), (test_x, test_y) = example.tokenized(given.examples)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        example.MODEL, num_labels=len(docstrings.PACKAGES)
    )
    for layer in [model.bert.embeddings, *model.bert.encoder.layer[: example.FROZEN_LAYERS]]:
        layer.requires_grad_(False)
    trained = [each for each in model.parameters() if each.requires_grad]
    data = torch.utils.data.TensorDataset(*map(torch.as_tensor, [*x.values(), y]))

    start, engine = time.perf_counter(), opacus.PrivacyEngine(accountant="prv")
    private, optimizer, criterion, loader = engine.make_private_with_epsilon(
        module=model.train(),
        optimizer=torch.optim.Adam(trained, example.LEARNING_RATE, eps=1e-7),
        criterion=torch.nn.CrossEntropyLoss(),
        data_loader=torch.utils.data.DataLoader(data, example.BATCH_SIZE),
        target_epsilon=example.EPSILON,
        target_delta=example.DELTA,
        epochs=given.epochs,
        max_grad_norm=example.CLIP_NORM,
        grad_sample_mode="ghost",
    )
    for _ in range(given.epochs):
        with BatchMemoryManager(
            data_loader=loader,
            max_physical_batch_size=example.EXAMPLES_AT_ONCE,
            optimizer=optimizer,
        ) as parts:
            for *inputs, labels in parts:
                optimizer.zero_grad()
                criterion(private(**dict(zip(x, inputs))).logits, labels).backward()
                optimizer.step()
    epsilon, seconds = engine.get_epsilon(example.DELTA), time.perf_counter() - start

    with torch.no_grad():
        logits = model.eval()(
            **{name: torch.as_tensor(each) for name, each in test_x.items()}
        ).logits
    print(
        f"{len(y)} examples, noise multiplier {optimizer.noise_multiplier:.3f}, epsilon "
        f"{epsilon:.2f}: accuracy {np.mean(logits.numpy().argmax(1) == test_y):.1%} after "
        f"{seconds:.0f} s"
    )


if __name__ == "__main__":
    main()
