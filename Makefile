PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install table test test-slow lint docs gpu-check

install: $(VENV)/.installed

# torchattacks goes in without its dependencies, which would only downgrade requests.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev,docs,autoattack,huggingface]'
	$(BIN)/python -m pip install --no-deps 'torchattacks>=3.5.1,<3.6'
	touch $@

table: install
	$(BIN)/python benchmarks/robustness_table.py $(ARGS)

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'not slow' $(ARGS)

test-slow: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m slow $(ARGS)

# It installs nothing, so that it runs without a network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.studies.gpu_check $(ARGS)

docs: install
	$(BIN)/python tools/api_page.py
	$(BIN)/mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
