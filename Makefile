# `make demo` and `make test` set up everything they need in .venv.
PYTHON ?= python3
BIN := .venv/bin
# Without its bytecode, every process that a test starts would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-slow lint keys versions gpu gpu-check gpu-test-sparse

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(wildcard lowprec/kernels/cpu/src/*.* lowprec/kernels/cpu/src/*/*.*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

# The recipes' tests on the oldest torch and transformers that pyproject.toml allows, and on the newest.
versions: install
	$(BIN)/pip install --quiet uv
	$(BIN)/python -m tests.versions

# Every check and figure that needs a GPU, the most telling first. `make gpu-check` and the like run one part.
# Once installed, none needs the network, and each is stopped after eight minutes.
GPU_TESTS := kernels fused step replay recipes
GPU_TABLES := long decode convert adamw short qlora
PART := HF_HUB_OFFLINE=1 timeout --foreground --kill-after=10 470

gpu: install
	$(MAKE) --keep-going -j1 gpu-check $(GPU_TESTS:%=gpu-test-%) gpu-test-sparse $(GPU_TABLES:%=gpu-time-%)

gpu-check:
	$(PART) $(BIN)/tune doctor --check cuda

gpu-test-sparse:
	$(PART) $(BIN)/pytest --quiet tests/sparse tests/graph -k cuda

gpu-test-%:
	$(PART) $(BIN)/pytest --quiet tests/gpu/test_$*.py -k "cuda or billion"

gpu-time-%:
	$(PART) $(BIN)/python -m benchmarks.gpu --only $*

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# After a built-in recipe's keys change: the table that `tune run RECIPE --help` prints.
keys: install
	$(BIN)/python -c "from lowprec.cli.keys import write_built_in_keys; write_built_in_keys()"
