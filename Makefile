# Each target sets up what it needs. ARGS goes to the program that it runs.
.PHONY: demo test bench bench-tf2 bench-peers dp-sgd lint test-tf2 test-tf21 test-gpu-kernels

# What the package and its tests need beside a TensorFlow that pip must not replace.
BESIDE_OWN_BUILD = 'protobuf<3.21' 'h5py<3' charset-normalizer importlib-metadata tqdm wrapt \
	hypothesis pytest pytest-xdist

demo:
	@scripts/environment .venv any -e .
	@.venv/bin/python -m tfsafeops demo $(ARGS)

test:
	@scripts/environment .venv any -e '.[test]'
	.venv/bin/python -m pytest $(ARGS)

bench:
	@scripts/environment .venv any -e '.[bench]'
	.venv/bin/python -m benchmarks $(ARGS)

bench-tf2:
	@scripts/environment .venv-tf2 2 -e '.[bench]'
	.venv-tf2/bin/python -m benchmarks $(ARGS)

bench-peers:
	@scripts/environment .venv-peers 2 -r benchmarks/peers/requirements.txt
	@$(MAKE) --no-print-directory bench ARGS='--peers .venv-peers/bin/python $(ARGS)'

dp-sgd:
	@scripts/environment .venv any -e '.[bench]'
	.venv/bin/python -m benchmarks.dp_sgd $(ARGS)

lint:
	@scripts/environment .venv any -e '.[lint]'
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-tf2:
	@scripts/environment .venv-tf2 2 -e '.[test]'
	.venv-tf2/bin/python -m pytest $(ARGS)

test-tf21:
	@scripts/environment .venv-tf21 1 tensorflow==2.1.4 $(BESIDE_OWN_BUILD)
	.venv-tf21/bin/python -m pytest -m regression --ignore tests/benchmarks $(ARGS)

test-gpu-kernels:
	@scripts/environment .venv-gpu 1 tensorflow-gpu==1.15.5 $(BESIDE_OWN_BUILD)
	.venv-gpu/bin/python -m pytest tests/gpu $(ARGS)
