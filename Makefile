PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long test-newest lint pytest gpu

demo: .venv/installed
	$(BIN)/python examples/digits.py

test: .venv/installed
	$(MAKE) --no-print-directory --jobs 2 lint pytest

test-long: .venv/installed
	GRAPHMOD_LONG=1 $(MAKE) --no-print-directory pytest

test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --editable '.[dev]'
	.venv-newest/bin/pip install --quiet --upgrade torch
	$(MAKE) --no-print-directory pytest BIN=.venv-newest/bin --assume-old=.venv/installed

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Many tests start a process, and each would compile the package again where Python writes no bytecode.
pytest: .venv/installed
	$(BIN)/python -m compileall -q graphmod tests benchmarks
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

# A GPU machine may have no network, so this installs nothing. ARGS=--dry-run tries it on the CPU.
gpu:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
