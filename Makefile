# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The install bundles the dashboard's scripts and styles, so a change to any of these repeats it.
SOURCES := pyproject.toml requirements/dev.txt package-lock.json hatch_build.py \
	$(wildcard nbtrain/views/charts/static/*.js nbtrain/views/charts/static/*.css)
PIP := $(BIN)/python -m pip install --quiet --constraint requirements/dev.txt
# A file's tests share a kernel, so they stay together. conftest.py puts the slow files first.
# Many tests wait, so three workers fill two cores. Hundreds start a Python, which needs the cached bytecode.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder

.PHONY: demo check test lint lab notebooks benchmarks versions chromium

demo: $(VENV)/.user
	$(BIN)/python examples/digits.py out/demo.html

check: lint
	$(PYTEST) -m "not slow" $(ARGS)

test: lint chromium
	$(PYTEST) $(ARGS)
	if command -v nvidia-smi >/dev/null; then $(BIN)/pytest -m gpu; fi

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: $(VENV)/.user
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter lab notebooks/01_quickstart.ipynb

notebooks: $(VENV)/.user
	$(BIN)/python -m notebooks.regenerate

benchmarks: $(VENV)/.dev
	$(PIP) livelossplot==0.6.1 traceml-ai==0.5.0
	$(BIN)/python -m benchmarks $(ARGS)

versions:
	$(PYTHON) -m tests.versions $(ARGS)

# The browser tests use the system's Chromium.
chromium:
	@sh .ci/chromium

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.user: $(SOURCES) | $(BIN)/python
	$(PIP) --editable ".[notebooks]"
	touch $@

$(VENV)/.dev: $(SOURCES) | $(BIN)/python
	$(PIP) --editable . --requirement requirements/dev.txt
	touch $@ $(VENV)/.user
