# Each target first installs what it needs into $(VENV). A stamp file records that, until pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WEB := examples/browser

.PHONY: demo browser test compare lint bench models install-mpi install-web
.NOTPARALLEL:

demo: $(VENV)/.installed-examples
	mkdir -p build
	$(BIN)/onnx-autodiff grad models/transformer.onnx -o build/transformer.grad.onnx
	$(BIN)/onnx-autodiff verify models/transformer.onnx build/transformer.grad.onnx
	$(call digits_step,build)
	$(BIN)/onnx-autodiff fit build/step.onnx --data build/train.npz --validation build/test.npz \
		--epochs 5 --learning-rate 0.003 --schedule cosine -o build/trained.safetensors
	$(BIN)/onnx-autodiff export build/digits.onnx build/trained.safetensors -o build/trained.onnx
	$(BIN)/python examples/digits.py build build/trained.onnx

# Serves a page that trains the same model.
browser: $(VENV)/.installed-examples install-web
	$(call digits_step,$(WEB)/digits)
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory $(WEB)

# The tests of the browser and of MPI are skipped until `make install-web install-mpi`. The first also needs Chromium.
test: $(VENV)/.installed-test
	$(BIN)/pytest -q -n 2 -rfEs

# Checks gradients and optimizers against PyTorch.
compare: $(VENV)/.installed-test $(VENV)/.installed-bench
	$(BIN)/pytest -q tests/comparisons

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench ONLY="mlp scale"` runs some of them.
bench: $(VENV)/.installed-bench install-mpi
	$(BIN)/python -m tests.benchmarks $(ONLY)

models: $(VENV)/.installed
	$(BIN)/python models/build.py

install-mpi: $(VENV)/.installed-mpich

install-web: $(WEB)/node_modules/.package-lock.json

define digits_step
	$(BIN)/python examples/digits.py $(1)
	$(BIN)/onnx-autodiff grad $(1)/digits.onnx --loss cross-entropy --optimizer adamw -o $(1)/step.onnx
endef

$(WEB)/node_modules/.package-lock.json: $(WEB)/package-lock.json
	cd $(WEB) && npm ci --ignore-scripts --no-audit --no-fund

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@ $(VENV)/.installed
