PYTHON ?= python3
CONFIG ?= configs/llama.yaml
BIN := .venv/bin
INSTALLED := .venv/.installed
# Bytecode is written even where the environment turns it off: tests start hundreds of processes.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))

.PHONY: install serve test test-fast lint gpu-check gpu-tune constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tailrace needs Python 3.11 or later: try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Ray's `serve run`, on loopback and with a quiet log.
serve: install
	@$(BIN)/python -m tailrace.serve $(CONFIG)

test: install
	$(PYTEST)

test-fast: install
	$(PYTEST) -m 'not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# No install step: it needs only torch, Triton and transformers. GPU_CHECK=--small runs on a CPU.
gpu-check:
	PYTHONPATH=benchmarks:cluster:workers:kernels $(GPU_PYTHON) -m gpu_check $(GPU_CHECK)

# Writes the tilings that are fastest on this GPU to the table that the backend reads.
gpu-tune:
	PYTHONPATH=benchmarks:cluster:workers:kernels $(GPU_PYTHON) -m gpu_tune $(GPU_TUNE)

# Pins what .venv holds now. torch pins its own CUDA libraries, and triton must match its pin.
constraints:
	$(BIN)/pip list --format freeze --exclude-editable --exclude pip --exclude setuptools | sed 's/+.*//' | grep -Ev '^(nvidia|cuda)' > constraints.txt
