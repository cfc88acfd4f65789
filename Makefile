# Each target sets up what it needs. ARGS goes to the program that it runs.
.PHONY: demo test test-all random-graphs lint bench bench-tf2 bench-peers dp-sgd \
	test-tf2 test-keras-hub test-keras3 test-tf216 test-tf215 test-py36 test-gpu-kernels

PYTEST = bin/python -m pytest -n auto --maxprocesses 4
QUICK = -m 'not slow'
# The other environments do without the benchmarks and their libraries.
TEST_TOOLS = hypothesis pytest pytest-xdist setuptools wheel
LIBRARY_ONLY = --ignore tests/benchmarks
# One request for all three targets, since each install builds the kernel again.
DEVELOPMENT = scripts/environment .venv any -e '.[test,lint]'
TF2 = scripts/environment .venv-tf2 2 -e '.[test,tf-keras,libraries]'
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
	@$(TF2)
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
	@$(TF2)
	.venv-tf2/bin/python -m benchmarks $(ARGS)

bench-peers:
	@scripts/environment .venv-peers 2 -r benchmarks/peers/requirements.txt
	@$(MAKE) --no-print-directory bench ARGS='--peers .venv-peers/bin/python $(ARGS)'

dp-sgd:
	@scripts/environment .venv any -e '.[bench]'
	.venv/bin/python -m benchmarks.dp_sgd $(ARGS)

test-tf2:
	@$(TF2)
	.venv-tf2/$(PYTEST) $(ARGS)

# Hugging Face's models need tf-keras, and are part of test-tf2. KerasHub's need Keras 3.
test-keras-hub:
	@$(TF2)
	TF_USE_LEGACY_KERAS=0 .venv-tf2/bin/python -m pytest tests/privacy/test_libraries.py $(ARGS)

test-keras3:
	@scripts/environment .venv-keras3 2 -e . $(TEST_TOOLS)
	.venv-keras3/$(PYTEST) $(QUICK) $(LIBRARY_ONLY) $(ARGS)

test-tf216:
	@scripts/environment .venv-tf216 tf215 -e . 'tensorflow==2.16.*' 'keras==3.3.*' $(TEST_TOOLS)
	.venv-tf216/$(PYTEST) $(QUICK) $(LIBRARY_ONLY) $(ARGS)

test-tf215:
	@scripts/environment .venv-tf215 tf215 -e . 'tensorflow==2.15.*' $(TEST_TOOLS)
	.venv-tf215/$(PYTEST) $(QUICK) $(LIBRARY_ONLY) $(ARGS)

test-py36:
	@$(PY36)
	.venv-py36/$(PYTEST) $(QUICK) $(LIBRARY_ONLY) $(ARGS)

test-gpu-kernels:
	@$(PY36)
	.venv-py36/bin/python -m pytest tests/gpu $(ARGS)
