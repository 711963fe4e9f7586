# `make demo` and `make test` set up everything they need in .venv.
PYTHON ?= python3
BIN := .venv/bin
# Without its bytecode, every process that a test starts would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-slow lint gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(wildcard lowprec/kernels/cpu/src/* lowprec/kernels/cpu/src/*/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

# Every check and figure that needs a GPU. Once installed, it needs no network.
gpu: install
	$(BIN)/pytest tests -k "cuda or billion" --ignore tests/gpu/test_triton.py
	$(BIN)/python -m benchmarks.gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
