PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Compiling modules as they are first used is much quicker than compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-slow lint wheel-check

quickstart: .venv/installed
	$(BIN)/boostres zoo run digits --export saved_models/digits
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python examples/call_export.py saved_models/digits

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

wheel-check:
	PYTHON=$(PYTHON) bash .ci/check-wheel

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@
