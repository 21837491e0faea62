PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: quickstart test test-slurm lint

quickstart: .venv/.installed
	$(BIN)/manyheads run quickstart

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slurm"

test-slurm: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slurm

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
