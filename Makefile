PYTHON ?= python3
BIN := .venv/bin

.PHONY: benchmark test lint gpu-check setup

benchmark: setup
	$(BIN)/lightning run benchmark --task esci

test: setup
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It installs nothing, so that it runs without a network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.speed.gpu_check

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(PIP_FLAGS) torch==2.13.0
	$(BIN)/pip install -q $(PIP_FLAGS) -e '.[dev]'
	touch $@
