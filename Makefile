PYTHON ?= python$(shell cat .python-version)
LOWEST_PYTHON ?= python3.12
VENV ?= .venv
LOWEST_VENV ?= .venv-lowest
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo bench docs lint test test-lowest test-full

install: $(INSTALLED)

$(INSTALLED): .python-version pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/torchrl-suf demo

.peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv .peers
	.peers/bin/python -m pip install --quiet --requirement benchmarks/peers.txt
	touch $@

bench: install .peers/.installed
	$(BIN)/python benchmarks/bench.py $(ONLY)

$(VENV)/.installed-docs: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[docs]'
	touch $@

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test: lint
	$(BIN)/pytest --numprocesses 2 -m 'not slow'

$(LOWEST_VENV)/.installed: pyproject.toml constraints-lowest.txt
	$(LOWEST_PYTHON) -m venv $(LOWEST_VENV)
	$(LOWEST_VENV)/bin/python -m pip install --quiet --constraint constraints-lowest.txt --editable '.[dev]'
	touch $@

test-lowest: $(LOWEST_VENV)/.installed
	$(LOWEST_VENV)/bin/pytest --numprocesses 2 -m 'not slow'

test-full: lint docs test-lowest
	$(BIN)/pytest --numprocesses 2
