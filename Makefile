# Each target installs what it needs into a virtual environment of its own.
PYTHON ?= python3
TORCH ?= torch
VENV ?= .venv
BIN := $(VENV)/bin

# The oldest releases that are supported.
OLDEST := torch==2.11.0 onnx==1.19.0 onnx-ir==1.2.0 onnxruntime==1.23.0

.PHONY: demo test test-slow test-cuda test-oldest test-onnx2torch bench

demo: $(VENV)/.verify
	$(BIN)/python examples/compile_loop.py

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n auto

test-slow: $(VENV)/.test
	$(BIN)/pytest -n auto -m slow

# It installs nothing, so that it runs without a network. PYTHON needs torch's CUDA build, onnx,
# onnx-ir, pytest and pytest-xdist.
test-cuda:
	$(PYTHON) -c "import torch, sys; torch.cuda.is_available() or sys.exit('torch finds no GPU')"
	$(PYTHON) -m pytest -n logical --maxprocesses 16 -m "not slow" tests/cuda

# Only files that have the marker are collected, as the others import more than is installed here.
test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/pytest -p no:cacheprovider -m "every_torch and not slow" \
		$$(grep -rl --include='test_*.py' every_torch tests)

# This build of torch takes several GB, of which the tests import little.
.venv-oldest/.installed: pyproject.toml Makefile
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q --no-compile $(OLDEST) pytest hypothesis -e ".[export,verify,text]"
	touch $@

test-onnx2torch: $(VENV)/.test $(VENV)/.onnx2torch
	$(BIN)/pytest tests/extending/test_onnx2torch.py

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks

# The stamp's name is the extra to install.
$(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" -e ".[$*]"
	touch $@
