PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: quickstart test test-slurm gpu lint

quickstart: .venv/.installed
	$(BIN)/manyheads run quickstart

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slurm and not gpu"

test-slurm: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slurm

gpu: .venv/.installed-dev
	MANYHEADS_TEST_GPU=1 $(BIN)/pytest --numprocesses 4 tests/test_gpu.py
	$(BIN)/python benchmarks/speed.py gpu-base gpu-big

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@
