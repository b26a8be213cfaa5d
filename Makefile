PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
PYTEST := PATH="$(CURDIR)/$(BIN):$$PATH" pytest --numprocesses 2 --dist loadfile
BENCHMARKS ?= jobs pipelines notebooks queries tpch language growth server
# The tests start many interpreters, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test integration lint wheel bench screenshot

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[dev]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(PYTEST) --nbval -m "not slow"

integration: $(VENV)/installed
	$(PYTEST) -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Builds the wheel, and tries it in an empty environment.
wheel:
	rm -rf build dist
	$(PYTHON) -m venv build/env
	build/env/bin/pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist .
	build/env/bin/pip install --quiet --disable-pip-version-check dist/*.whl
	build/env/bin/python tests/installed.py

# Regenerates docs/dashboard.png. It needs Chromium.
screenshot: $(VENV)/installed
	$(BIN)/python docs/make_screenshot.py

bench: $(VENV)/installed
	$(PIP) --editable '.[dev,bench]'
	for name in $(BENCHMARKS); do PATH="$(CURDIR)/$(BIN):$$PATH" python benchmarks/$$name.py || exit; done
