PYTHON ?= python3
BIN := .venv/bin
# Modules are compiled when they are first imported, which saves the set-up a minute if the result may be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint proto benchmarks soak soak-grpcio stateful

demo: .venv/.dev
	$(BIN)/gausscore demo

test: .venv/.dev
	$(BIN)/gausscore demo > /dev/null  # compiles the kernels once, and not in each worker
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

soak: .venv/.dev
	$(BIN)/python -m tests.soak --seconds 300

# The same, with the callers on the oldest and on the newest grpcio that the client allows.
soak-grpcio: .venv/.dev
	$(BIN)/python -m tests.soak --seconds 300 --grpcio oldest --grpcio newest

# Random writes beside a plain copy, with the server killed again and again; then the same on two shards.
stateful: .venv/.dev
	$(BIN)/python -m tests.stateful --kills 100
	$(BIN)/python -m tests.stateful --kills 10 --shards 2

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@
