PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Before 23.1, as in Debian 12, pip runs a source package's setup.py itself unless told not to, and seqeval's then fails.
export PIP_USE_PEP517 := true

# The tests start Python hundreds of times, and each start would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# A further condition on the markers of the end-to-end, CUDA and SLURM tests, as in `make test-slurm ONLY="not slow"`.
and_only = $(if $(ONLY), and $(ONLY))

# The tests with a marker. Their files are named, since to collect the others takes seconds of imports.
marked = -m "$(1) and not hub$(and_only)" $(shell grep -rlF --include='test_*.py' pytest.mark.$(1) tests | sort)

.PHONY: quickstart check test test-hub test-e2e test-cuda test-slurm test-slow test-oldest gpu lint docs

quickstart: .venv/.installed
	$(BIN)/manyheads run quickstart

check: lint
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal $(call marked,quick)

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slurm and not gpu and not e2e and not hub"

test-hub: .venv/.installed-dev
	$(BIN)/pytest -m hub

test-e2e: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(call marked,e2e)

# More workers than cores, since these tests spend much of their time waiting for SLURM's timers.
test-slurm: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(call marked,slurm)

test-cuda: .venv/.installed-dev
	MANYHEADS_TEST_GPU=pretend $(BIN)/pytest --numprocesses 2 --dist worksteal -m "gpu$(and_only)" tests/backends/cuda

test-slow:
	$(MAKE) --keep-going test-e2e test-cuda test-slurm ONLY=slow

# Each lower bound of pyproject.toml as the very version, in an environment of its own.
test-oldest: OLDEST ?= .venv-oldest
test-oldest:
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	grep -oP '(?<=")[a-z][][\w.-]*>=[\d.]+' pyproject.toml | sed 's/\[.*]//; s/>=/==/' >$(OLDEST)/constraints.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/constraints.txt --editable ".[dev]"
	$(OLDEST)/bin/pytest --numprocesses 2 --dist worksteal -m "not slurm and not gpu and not hub"

gpu: .venv/.installed-dev
	$(BIN)/python benchmarks/gpu_report.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@
