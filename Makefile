PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint setup

demo: setup
	OMP_NUM_THREADS=1 $(BIN)/python train.py --config demo over_write=true

# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile the source again.
test: setup
	$(BIN)/python -m compileall -q kilnlm *.py
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m "not slow" -n 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kilnlm needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	$(BIN)/python -m pip install --no-deps -e .
	touch $@
