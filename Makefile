PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# A worker holds torch and often a server, so more than a few only run short of memory.
WORKERS := --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow install gpu pins bench bench-quick peers dac-plus

demo: $(READY)
	$(BIN)/calibrant run demo

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest $(WORKERS) -m "not slow"

# Killed processes, clusters, schedules and installed wheels.
test-slow: $(READY)
	$(BIN)/pytest $(WORKERS) -m slow

bench: peers
	$(BIN)/python -m benchmarks

bench-quick: peers
	$(BIN)/python -m benchmarks --quick

peers: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"

# Runs the study and rewrites the tables of docs/dac-plus.md.
dac-plus: $(READY)
	$(BIN)/python -m benchmarks.dac_plus

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "calibrant needs Python 3.11 or later; try: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# faiss-gpu overwrites faiss-cpu's files and declares no conflict, so only one may be installed.
gpu: $(READY)
	$(BIN)/pip uninstall --yes faiss-cpu
	$(BIN)/pip install --constraint constraints.txt faiss-gpu

# Writes constraints.txt from what .venv holds.
pins:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
