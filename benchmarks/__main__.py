"""Times tfsafeops beside its peers, and prints each target with the ratio that was measured."""

import argparse
import contextlib
import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any, Dict

from benchmarks import sizes, tables
from benchmarks.comparison import Failure
from benchmarks.peers.client import Frameworks
from benchmarks.startup import machine, positive, start_tensorflow

_UNDER_XLA = ("per-example", "lstm")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    option, sections = parser.add_argument, list(tables.SECTIONS)
    models = [*sizes.MODELS["cpu"], *sizes.ARCHITECTURES["cpu"]]
    option("--device", choices=["cpu", "gpu", "second-cpu"], default="cpu")
    option("--json", metavar="FILE", type=Path, help="write the results there")
    option("--sections", nargs="+", choices=sections, help="default: all but architectures")
    option("--models", nargs="+", choices=models, default=models)
    option("--peers", metavar="PYTHON", help="a Python with benchmarks/peers/requirements.txt")
    option("--xla", action="store_true", help="compile each candidate; needs TensorFlow 2")
    option("--seconds", type=positive, default=1.5, help="to time a candidate for (default: 1.5)")
    option("--tiny", action="store_true", help="only check that everything runs and agrees")
    return parser


def _gpu_name() -> str:
    import tensorflow.compat.v1 as tf
    from tensorflow.python.client import device_lib

    from benchmarks.graphs import config_for

    if not tf.test.is_built_with_cuda():
        raise Failure(f"TensorFlow {tf.__version__} here is built without CUDA")
    for device in device_lib.list_local_devices(config_for("gpu")):
        if device.device_type == "GPU":
            return device.physical_device_desc.partition("name: ")[2].partition(",")[0]
    raise Failure("TensorFlow finds no usable GPU")


def _measure(options: argparse.Namespace, frameworks: Any) -> Dict[str, Any]:
    from benchmarks.graphs import Setting

    on_gpu = options.device == "gpu"
    setting = Setting(
        device=options.device,
        sizes="tiny" if options.tiny else "gpu" if on_gpu else "cpu",
        seconds=1e-3 if options.tiny else options.seconds,
        models=options.models,
        frameworks=frameworks,
    )
    about = {**machine(), **(frameworks.versions if frameworks else {})}
    if on_gpu:
        about["hardware"] = f"{_gpu_name()}; {about['hardware']}"
    results = {"machine": about, "device": options.device, "sizes": setting.sizes, "tables": []}
    print(tables.heading(results), end="\n\n", flush=True)
    for section in options.sections or (_UNDER_XLA if options.xla else tables.USUAL_SECTIONS):
        module = importlib.import_module(f"benchmarks.sections.{section.replace('-', '_')}")
        start = time.monotonic()
        for table in module.tables(setting):
            table.update(section=section, took_seconds=time.monotonic() - start)
            results["tables"].append(table)
            print(tables.case_table(table), end="\n\n", flush=True)
            if options.json:  # after each table, so that Ctrl-C loses little
                options.json.write_text(json.dumps(results))
            start = time.monotonic()
    return results


def main() -> int:
    options = _parser().parse_args()
    try:
        if options.json:
            options.json.parent.mkdir(parents=True, exist_ok=True)
        start_tensorflow(options.xla)
        with contextlib.ExitStack() as stack:
            frameworks = None
            if options.peers:
                frameworks = Frameworks(options.peers, on_gpu=options.device == "gpu")
                stack.callback(frameworks.close)
            results = _measure(options, frameworks)
    except (Failure, OSError) as error:
        hint = " `python -m tfsafeops doctor` checks the GPU." if options.device == "gpu" else ""
        print(f"Cannot run the benchmarks: {error}.{hint}", file=sys.stderr)
        return 2
    print("\n\n".join(filter(None, (tables.targets_table(s, [results]) for s in tables.SECTIONS))))
    rows = [row for table in results["tables"] for row in table["rows"]]
    return int(any("failure" in row and not row["peer"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
