"""The sizes of every case: for two CPU cores, to fill a GPU, and for a smoke test."""

from typing import Dict, List

Size = Dict[str, int]


def _named(names: str, *values: int) -> Size:
    return dict(zip(names.split(), values))


def _models(*sizes: List[int]) -> Dict[str, Size]:
    axes = {
        "mlp": "batch width",
        "cnn": "batch",
        "lstm": "batch steps units",
        "language_model": "batch steps units words",
        "transformer": "batch steps width layers words",
    }
    return {model: _named(names, *size) for (model, names), size in zip(axes.items(), sizes)}


def _layers(*sizes: List[int]) -> List[Size]:
    return [_named("batch steps inputs units", *size) for size in sizes]


MODELS = {
    "cpu": _models([128, 512], [256], [32, 35, 200], [32, 35, 200, 10000], [32, 64, 128, 2, 1000]),
    "gpu": _models(
        [512, 1024], [4096], [256, 70, 512], [128, 70, 256, 10000], [128, 128, 256, 4, 1000]
    ),
    "tiny": _models([5, 20], [3], [5, 4, 18], [5, 4, 18, 30], [5, 4, 20, 1, 30]),
}
LAYERS = {
    "cpu": _layers([20, 35, 200, 200], [64, 100, 128, 256], [20, 35, 650, 650]),
    "gpu": _layers([256, 70, 512, 512], [256, 200, 256, 1024], [128, 70, 1500, 1500]),
    "tiny": _layers([5, 4, 14, 18]),
}
RESEARCH = {
    name: [_named("batch steps width words", *size) for size in each]
    for name, each in {
        "cpu": [
            [32, 50, 128, 10000],
            [32, 35, 200, 50000],
            [256, 10, 256, 10000],
            [64, 32, 32, 0],
            *[[32, 35, 200, 10000]] * 2,
            [256, 20000, 64, 10000],
        ],
        "gpu": [
            [256, 100, 256, 30000],
            [128, 70, 512, 200000],
            [4096, 10, 512, 100000],
            [256, 64, 64, 0],
            *[[128, 70, 512, 10000]] * 2,
            [1024, 200000, 256, 100000],
        ],
        "tiny": [[3, 4, 2, 9]] * 7,
    }.items()
}


def _architectures(text: List[int], layers: List[int], images: List[List[int]]) -> Dict[str, Size]:
    texts = {
        name: _named("batch steps layers", *text, n) for name, n in zip(("gpt2", "bert"), layers)
    }
    pairs = zip(("mobilenet_v2", "resnet50", "convnext"), images)
    return {**texts, **{name: _named("batch pixels", *size) for name, size in pairs}}


ARCHITECTURES = {  # six layers of GPT-2 are distilgpt2
    "cpu": _architectures([8, 16], [6, 12], [[32, 64], [16, 64], [16, 64]]),
    "gpu": _architectures([32, 128], [12, 12], [[64, 224]] * 3),
    "tiny": _architectures([2, 4], [1, 1], [[2, 32]] * 3),
}
# Building takes the same time at any width, so only the depth is real.
_DEEP = {
    "deep_mlp": _named("batch width layers", 4, 64, 150),
    "transformer": _named("batch steps width layers words", 4, 8, 16, 6, 30),
    "unrolled_lstm": _named("batch steps units", 4, 200, 16),
}
DEEP = {
    "cpu": _DEEP,
    "gpu": _DEEP,
    "tiny": {"unrolled_lstm": _named("batch steps units", 2, 2, 4)},
}
BLOCKS = {
    "cpu": _named("blocks batch width", 24, 1024, 64),
    "gpu": _named("blocks batch width", 24, 16384, 512),
    "tiny": _named("blocks batch width", 2, 5, 18),
}
LOOPS = {
    "cpu": _named("steps batch width", 100, 32, 128),
    "gpu": _named("steps batch width", 100, 256, 1024),
    "tiny": _named("steps batch width", 3, 5, 18),
}


def describe(size: Size) -> str:
    return ", ".join(f"{name} {value:,}" for name, value in size.items())
