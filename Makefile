PYTHON ?= python3
BASE ?= HEAD
BIN := .venv/bin

.PHONY: demo test test-all lint replay

demo: .venv/installed
	@$(BIN)/python samples/five_changes.py

test: .venv/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

test-all: .venv/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal --full

lint: .venv/installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

replay: .venv/installed
	$(BIN)/python tools/replay/compare.py $(BASE)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/python -m pip install -q -e '.[test,lint]'
	touch $@
