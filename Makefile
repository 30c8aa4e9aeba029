PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Further requirements for the environment, such as PINS=transformers==5.17.0
PINS ?=
# Which tests to run, as a pytest marker expression.
ONLY ?= gpu or not gpu
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 8

.PHONY: demo test suite upstream lint

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

suite: $(VENV)/installed
	$(PYTEST) -m "$(ONLY)"

test: suite
	TRITON_INTERPRET=1 $(PYTEST) -m "kernel and not gpu and ($(ONLY))"

# Transformers' own model tests come only with its source distribution, and fit only that release.
upstream: $(VENV)/installed
	rm -rf build/upstream
	$(BIN)/python -m pip download --quiet --no-deps --no-binary transformers --dest build/upstream \
		$$($(BIN)/python -m pip freeze | grep ^transformers==)
	tar -xf build/upstream/*.tar.gz -C build/upstream --strip-components 1
	TRANSFORMERS_TESTS=build/upstream/tests $(PYTEST) -o addopts=--import-mode=importlib tests/upstream.py

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
