# Each target sets up what it needs. ARGS goes to the program that it runs.
.PHONY: demo test test-all random-graphs lint bench bench-tf2 bench-peers dp-sgd \
	test-tf2 test-keras3 test-tf215 test-py36 test-gpu-kernels test-tf21

PYTEST = bin/python -m pytest -n auto --maxprocesses 4
QUICK = -m 'not slow'
# The other environments do without the benchmarks and their libraries.
TEST_TOOLS = hypothesis pytest pytest-xdist setuptools wheel
LIBRARY_ONLY = --ignore tests/benchmarks
# One request for all three targets, since each install builds the kernel again.
DEVELOPMENT = scripts/environment .venv any -e '.[test,lint]'
PY36 = scripts/environment .venv-py36 py36 -e . tensorflow-gpu==1.15.5 $(TEST_TOOLS)

demo:
	@scripts/environment .venv any -e .
	@.venv/bin/python -m tfsafeops demo $(ARGS)

test:
	@$(DEVELOPMENT)
	.venv/$(PYTEST) $(QUICK) $(ARGS)

test-all:
	@$(DEVELOPMENT)
	.venv/$(PYTEST) $(ARGS)

random-graphs:
	@scripts/environment .venv-tf2 2 -e '.[test,tf-keras]'
	.venv-tf2/bin/python -m tests.per_example.random_graphs $(or $(ARGS),200)

lint:
	@$(DEVELOPMENT)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench:
	@scripts/environment .venv any -e '.[bench]'
	.venv/bin/python -m benchmarks $(ARGS)

bench-tf2:
	@scripts/environment .venv-tf2 2 -e '.[bench,tf-keras]'
	.venv-tf2/bin/python -m benchmarks $(ARGS)

bench-peers:
	@scripts/environment .venv-peers 2 -r benchmarks/peers/requirements.txt
	@$(MAKE) --no-print-directory bench ARGS='--peers .venv-peers/bin/python $(ARGS)'

dp-sgd:
	@scripts/environment .venv any -e '.[bench]'
	.venv/bin/python -m benchmarks.dp_sgd $(ARGS)

test-tf2:
	@scripts/environment .venv-tf2 2 -e '.[test,tf-keras]'
	.venv-tf2/$(PYTEST) $(ARGS)

test-keras3:
	@scripts/environment .venv-keras3 2 -e . $(TEST_TOOLS)
	.venv-keras3/$(PYTEST) $(QUICK) $(LIBRARY_ONLY) $(ARGS)

test-tf215:
	@scripts/environment .venv-tf215 tf215 -e . 'tensorflow==2.15.*' $(TEST_TOOLS)
	.venv-tf215/$(PYTEST) $(QUICK) $(LIBRARY_ONLY) $(ARGS)

test-py36:
	@$(PY36)
	.venv-py36/$(PYTEST) $(QUICK) $(LIBRARY_ONLY) $(ARGS)

test-gpu-kernels:
	@$(PY36)
	.venv-py36/bin/python -m pytest tests/gpu $(ARGS)

# On Python 3.7 the package asks for TensorFlow 1.15.5, so its other needs are named here.
test-tf21:
	@scripts/environment .venv-tf21 1 tensorflow==2.1.4 'protobuf<3.21' 'h5py<3' \
		charset-normalizer filelock importlib-metadata scipy tqdm wrapt $(TEST_TOOLS)
	@scripts/environment .venv-tf21 1 --no-deps -e .
	.venv-tf21/$(PYTEST) -m regression $(LIBRARY_ONLY) $(ARGS)
