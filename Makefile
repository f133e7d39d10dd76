# Each target first installs what it needs into $(VENV). A stamp file records that, until pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench models
.NOTPARALLEL:

demo: $(VENV)/.installed
	mkdir -p build
	$(BIN)/onnx-autodiff grad models/transformer.onnx -o build/transformer.grad.onnx
	$(BIN)/onnx-autodiff verify models/transformer.onnx build/transformer.grad.onnx

test: $(VENV)/.installed-test
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench ONLY="mlp scale"` runs some of them.
bench: $(VENV)/.installed-bench
	$(BIN)/python -m tests.benchmarks $(ONLY)

models: $(VENV)/.installed
	$(BIN)/python models/build.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@ $(VENV)/.installed
