# Each target installs what it needs into a virtual environment of its own.
PYTHON ?= python3
TORCH ?= torch
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow bench

demo: $(VENV)/.verify
	$(BIN)/python examples/compile_loop.py

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n auto

test-slow: $(VENV)/.test
	$(BIN)/pytest -n auto -m slow

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks

# The stamp's name is the extra to install.
$(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" -e ".[$*]"
	touch $@
