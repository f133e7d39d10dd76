# Each target first installs what it needs into $(VENV). A stamp file records that, until pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WEB := examples/browser
DIGITS := $(WEB)/digits
CPP := build/cpp-libraries
SLOW := network or external or exhaustive

.PHONY: demo browser test test-all lint bench models install-mpi install-web install-cpp install-optimum
.NOTPARALLEL:

# Fine-tunes the published MiniLM, which it downloads, and prints its accuracy on held-out text.
demo: $(VENV)/.installed-text
	$(BIN)/python examples/docstrings.py build/demo
	$(BIN)/onnx-autodiff finetune Xenova/all-MiniLM-L6-v2 --data build/demo/train.csv -o build/demo/tuned
	$(BIN)/onnx-autodiff evaluate build/demo/tuned --data build/demo/test.csv

# Serves a page that trains the same model.
browser: $(VENV)/.installed-examples install-web
	$(BIN)/python examples/digits.py $(DIGITS)
	$(BIN)/onnx-autodiff grad $(DIGITS)/digits.onnx --loss cross-entropy --optimizer adamw \
		--target webgpu --compact-state -o $(DIGITS)/step.onnx
	$(BIN)/onnx-autodiff export $(DIGITS)/digits.onnx $(DIGITS)/step.state.safetensors \
		--weights inputs -o $(DIGITS)/predict.onnx
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory $(WEB)

# Once the packages are installed, this needs no network.
test: $(VENV)/.installed-test
	$(BIN)/pytest -q -n 2 -rfEs -m "not ($(SLOW))"

# Adds the tests that download, the browser, MPI, PyTorch and the rest of the long tables. It needs Chromium, npm,
# CMake, g++ and micromamba.
test-all: test $(VENV)/.installed-bench install-mpi install-web install-cpp install-optimum
	REQUIRE_ALL_TESTS=1 $(BIN)/pytest -q -n 2 -rfEs -m "$(SLOW)"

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

install-web: js/node_modules/.package-lock.json $(WEB)/node_modules/.package-lock.json
	cd js && npm run --silent build

%/node_modules/.package-lock.json: %/package-lock.json
	cd $* && npm ci --ignore-scripts --no-audit --no-fund

install-cpp: $(CPP)/conda-meta

$(CPP)/conda-meta:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(CPP)" --override-channels --channel conda-forge \
		"onnxruntime-cpp=1.24.2=*cpu" nlohmann_json

# Optimum needs an earlier transformers than the other tests do, so it gets a folder of its own.
install-optimum: build/optimum/optimum

build/optimum/optimum: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target build/optimum \
		optimum==2.1.0 optimum-onnx==0.1.0 transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 \
		requests urllib3 certifi charset-normalizer

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@ $(VENV)/.installed
