# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
# The CUDA instances take minutes to compile, so by default they are built only where a GPU is.
export CKREG_CUDA ?= $(if $(shell command -v nvidia-smi),AUTO,OFF)
export PATH := $(abspath $(VENV))/bin:$(PATH)

RUN := $(VENV)/bin/python -m
PLUGINS := $(wildcard plugins/*)
BUILT := $(VENV)/.built-cuda-$(CKREG_CUDA)
SOURCES := $(shell find native plugins -type f \
	-not -path '*/build/*' -not -path '*/__pycache__/*')

.PHONY: demo test bench lint build
.NOTPARALLEL:

demo: build
	$(RUN) ckreg plugins
	$(RUN) ckreg resolve examples/grouped_gemm.yaml --explain
	$(RUN) ckreg run examples/grouped_gemm.yaml
	$(RUN) ckreg run examples/experts_int8_bias_gelu.yaml
	$(RUN) ckreg run examples/bias_permute.yaml

test: build $(VENV)/.extra-test
	$(RUN) pytest -q -n auto --maxprocesses 12 $(ARGS)

bench: build $(VENV)/.extra-bench
	$(RUN) benchmarks $(ARGS)

lint: $(VENV)/.extra-lint
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	git ls-files '*.h' '*.cpp' '*.cu' '*.cuh' | xargs clang-format --dry-run --Werror
	$(VENV)/bin/lint-imports --no-cache
	$(RUN) mypy
	$(RUN) mypy ckreg/templates/python/src/ckreg_myplugin/__init__.py
	$(RUN) mypy ckreg/templates/native/src/ckreg_myplugin/__init__.py

build: $(BUILT)

# Without build isolation, each plugin's build folder is reused and only what changed compiles.
$(BUILT): $(VENV)/.extra-build $(SOURCES)
	@echo "Compiling the plugins with CKREG_CUDA=$(CKREG_CUDA); the first time takes minutes."
	$(RUN) pip install -q --no-build-isolation --no-deps -e . $(PLUGINS:%=-e %)
	@rm -f $(VENV)/.built-*; touch $@

# The benchmarks' figures are against these releases.
$(VENV)/.extra-bench: PINNED := torch==2.13.0 transformers==5.27.1
$(VENV)/.extra-%: $(VENV)/.extra-build
	$(RUN) pip install -q --no-build-isolation $(PINNED) -e '.[$*]'
	@touch $@

$(VENV)/.extra-build: pyproject.toml CMakeLists.txt | $(VENV)/bin/python
	$(RUN) pip install -q -e '.[build]'
	@touch $@

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)
