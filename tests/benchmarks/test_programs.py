import gzip
import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from benchmarks import dp_sgd, report, tables
from tests.cli.launch import environment, python
from tests.privacy.oracle import as_keras_runs
from tests.support import needs_kernel


@pytest.mark.slow
@needs_kernel
def test_the_suite_runs_agrees_and_makes_its_page(tmp_path):
    path, page = tmp_path / "new" / "results.json", tmp_path / "page.md"
    options = ["--tiny", "--device", "second-cpu", "--models", "mlp", "--json", path]
    result = python("-m", "benchmarks", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(path.read_text())["tables"]
    assert {table["section"] for table in found} == set(tables.USUAL_SECTIONS)
    assert all("seconds" in row for row in found[0]["rows"]), "every peer can run an MLP"
    assert "disagrees" not in result.stdout and "failed" not in result.stdout

    page.write_text(f"Method\n\n{report.BEGIN}\nstale\n{report.END}\n\nMore\n")
    readme = tmp_path / "README.md"
    readme.write_text(page.read_text())
    report.main([str(path), str(path), "--page", str(page), "--readme", str(readme)])
    assert "times `tf.gradients`" in readme.read_text() and "Opacus" not in readme.read_text()
    text = page.read_text()
    assert text.startswith("Method\n") and text.endswith("\nMore\n") and "stale" not in text
    assert text.count("Clipped sum / plain gradient") == 1
    assert "three matmuls" in text and "(page.png)" in text
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_gpu_benchmark_never_falls_back_to_the_cpu():
    hidden = environment(CUDA_VISIBLE_DEVICES="-1")
    result = python("-m", "benchmarks", "--device", "gpu", env=hidden)
    reason = "no usable GPU" if tf.test.is_built_with_cuda() else "without CUDA"
    assert result.returncode == 2 and reason in result.stderr and not result.stdout


@pytest.mark.slow
@as_keras_runs
def test_dp_sgd_learns_from_files_in_the_mnist_format(tmp_path):
    labels = np.arange(1024, dtype=np.uint8) % 2
    images = np.zeros([1024, 28, 28], np.uint8)
    images[labels == 0, :14] = images[labels == 1, 14:] = 255
    for part in ("train", "t10k"):
        for name, header, array in (("labels-idx1", 8, labels), ("images-idx3", 16, images)):
            content = gzip.compress(bytes(header) + array.tobytes())
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(content)
    training, test = dp_sgd.load(tmp_path, "train"), dp_sgd.load(tmp_path, "t10k")
    assert training[0].max() == 1
    result = dp_sgd.train(training, test, epochs=2, batch=256, seed=0)
    assert result["accuracy"] == 1 and 2.99 < result["epsilon"] <= 3


@pytest.mark.slow
def test_dp_sgd_says_where_to_get_the_data(tmp_path):
    result = python("-m", "benchmarks.dp_sgd", "--data", tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "dataset-fashion-mnist" in line
