PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt
NEWEST_PYTHON ?= python3.13
NEWEST_PIP := .venv-newest/bin/pip install --quiet --no-compile --disable-pip-version-check
# Pip compiles nothing here, so without bytecode files every command would compile JAX anew.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile
# These open no run's folder, and start no worker or job.
PURE_TESTS := \
	tests/replay_memory \
	tests/agents/actor_critic/test_off_policy.py \
	tests/agents/components \
	tests/agents/imitation \
	tests/agents/multi_agent \
	tests/agents/world_model \
	tests/agents/networks/test_layers.py \
	tests/agents/offline \
	tests/agents/policy/test_model.py \
	tests/agents/policy/test_tensor_file.py \
	tests/agents/test_losses.py \
	tests/agents/test_resets.py \
	tests/agents/value/test_against_rlax.py \
	tests/agents/value/test_every_agent.py \
	tests/agents/value/test_normalized_observations.py \
	tests/agents/value/test_updates.py \
	tests/agents/value/test_worked_values.py \
	tests/runners/environments/host/test_host.py \
	tests/runners/environments/test_games.py \
	tests/runners/environments/test_gym.py \
	tests/runners/gin_config/test_input_limits.py \
	tests/runners/gin_config/test_older_dopamine.py \
	tests/runners/gin_config/test_suggestions.py \
	tests/runners/reports/test_page_data.py \
	tests/runners/reports/test_statistics.py \
	tests/runners/searches/test_choices.py

.PHONY: train test quick lint pytest newest

train: .venv/base.installed
	$(BIN)/python -m runners.train --gin_files=configs/classic/dqn_cartpole.gin

test: .venv/test.installed
	$(MAKE) --jobs=2 lint pytest

quick: .venv/test.installed
	$(PYTEST) $(PYTEST_FLAGS) $(PURE_TESTS)

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/test.installed
	$(PYTEST) $(PYTEST_FLAGS)

newest: .venv-newest/installed
	.venv-newest/bin/pytest --numprocesses=2 --dist=loadfile $(PYTEST_FLAGS)

# With no constraints. Gymnax and the ONNX exporter ask for an older JAX, so that is raised last.
.venv-newest/installed: setup.py
	$(NEWEST_PYTHON) -m venv .venv-newest
	$(NEWEST_PIP) --editable ".[all,test,envpool,playground]"
	$(NEWEST_PIP) --no-deps craftax
	$(NEWEST_PIP) --upgrade --no-warn-conflicts jax
	touch $@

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
