PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Further requirements for the environment, such as PINS=transformers==5.17.0
PINS ?=
# Which tests to run, as a pytest marker expression.
ONLY ?= gpu or not gpu
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test suite upstream sanitize lint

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

# The caching allocator would hide an access beyond a tensor's end, but CUDA graphs and memory counters need it.
# PyTorch's own kernels have mangled names, and are left out for speed.
sanitize: $(VENV)/installed
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name-exclude kns=_Z \
		$(BIN)/python -m pytest -q -m gpu tests/kernels tests/attention/test_exactness.py \
		-k "not (graph or launching or memory or budget or 32_bits)"

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
