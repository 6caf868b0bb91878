PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: sweep test test-slow lint bench api gpu-check

sweep: $(VENV)/installed
	$(BIN)/jaxgd sweep $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow" $(ARGS)

test-slow: $(VENV)/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

api: $(VENV)/installed-docs
	$(BIN)/python docs/build_api.py build/api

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
