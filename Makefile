PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt
# Pip compiles nothing here, so without bytecode files every command would compile JAX anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test lint pytest

train: .venv/base.installed
	$(BIN)/python -m runners.train --gin_files=configs/classic/dqn_cartpole.gin

test: .venv/test.installed
	$(MAKE) --jobs=2 lint pytest

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/test.installed
	$(BIN)/pytest --numprocesses=2 --dist=loadfile $(PYTEST_FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base.installed: setup.py constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

# Craftax needs pygame only to be played by hand, and that would overwrite pygame-ce.
.venv/test.installed: setup.py constraints.txt | $(BIN)/python
	$(PIP) --editable ".[all,test,envpool,playground]"
	$(PIP) --no-deps craftax
	touch $@
