PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Further requirements for the environment, such as PINS=transformers==5.17.0
PINS ?=
# Which tests to run, as a pytest marker expression.
ONLY ?= gpu or not gpu
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 8

.PHONY: demo test lint

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(PYTEST) -m "$(ONLY)"
	TRITON_INTERPRET=1 $(PYTEST) -m "kernel and not gpu and ($(ONLY))"

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
