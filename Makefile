PYTHON ?= python3
BIN := .venv/bin
# Modules are compiled when they are first imported, which saves the set-up a minute if the result may be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint proto benchmarks

demo: .venv/.dev
	$(BIN)/gausscore demo

test: .venv/.dev
	$(BIN)/python -c 'import gausscore_server.kernels.cpu.backend, gausscore_server.rpc.server'  # compile once, not in each worker
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint
	PYTHON=$(PYTHON) proto/generate.sh --check

proto:
	PYTHON=$(PYTHON) proto/generate.sh

benchmarks: .venv/.benchmarks
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@
