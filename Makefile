PYTHON ?= python3
VENV ?= .venv
LOWEST ?= .venv-lowest
BIN := $(VENV)/bin

.PHONY: sweep test test-slow test-lowest lint bench docs gpu-check

sweep: $(VENV)/installed
	$(BIN)/jaxgd sweep $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow" $(ARGS)

test-slow: $(VENV)/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow $(ARGS)

# Each ">=" among the dependencies becomes "==", and the README's code runs on the result.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\(.*\)".*/\1==\2/p' pyproject.toml > $(LOWEST)/bounds.txt
	$(LOWEST)/bin/pip install --quiet --no-compile --constraint $(LOWEST)/bounds.txt --editable . pytest
	$(LOWEST)/bin/pytest -q tests/test_docs.py tests/test_tables.py tests/test_saving.py \
		-k "README or test_tables or test_saving"

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/installed-docs
	$(BIN)/zensical build --clean --strict

# It installs nothing: PYTHON must have JAX's GPU build, pytest and the peers.
gpu-check:
	$(PYTHON) -c "import jax; jax.devices('gpu')"
	$(PYTHON) -m pytest -q -m gpu tests/test_gpu.py tests/test_kernel.py
	$(PYTHON) -m benchmarks gpu
	$(PYTHON) -m benchmarks accelerator

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
