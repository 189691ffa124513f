PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
FLOORS := .venv-floors
WANTS_GPU := .venv/.wants-faiss-gpu
# faiss-gpu overwrites faiss-cpu's files and declares no conflict. Every install brings faiss-cpu back, so each ends here.
KEEP_FAISS_GPU = if [ -e $(WANTS_GPU) ]; then $(BIN)/pip uninstall --quiet --yes faiss-cpu faiss-gpu \
	&& $(BIN)/pip install --quiet --constraint constraints.txt faiss-gpu==1.15.1; fi
# A worker holds torch and often a server, so more than a few only run short of memory.
WORKERS := --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo lint test test-slow floors install runtime gpu pins reference bench bench-quick peers paper

demo: $(READY)
	$(BIN)/calibrant run demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(READY)
	$(BIN)/pytest $(WORKERS) -m "not slow"

# Killed processes, clusters, schedules, installed wheels, simulations, and scenarios that take several seconds.
test-slow: $(READY)
	$(BIN)/pytest $(WORKERS) -m slow

# Runs the demo with the oldest version of each dependency that pyproject.toml allows.
floors: $(FLOORS)/.installed
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && $(FLOORS)/bin/calibrant run demo --store "$$scratch/store"

# Each ">=" becomes "==". A resolver that only prefers old versions would pass over a floor that does not resolve.
$(FLOORS)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(FLOORS)
	$(FLOORS)/bin/pip install --quiet uv
	sed -n '/^dependencies = /,/^]/s/^ *"\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml > $(FLOORS)/floors.txt
	$(FLOORS)/bin/uv pip install --quiet --python $(FLOORS) --constraint $(FLOORS)/floors.txt --editable .
	touch $@

bench: peers
	$(BIN)/python -m benchmarks

bench-quick: peers
	$(BIN)/python -m benchmarks --quick

peers: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	@$(KEEP_FAISS_GPU)

# Rewrites the tables of docs/evidence from the figures that are kept there. RUN names studies to run first.
paper: $(READY)
	$(BIN)/python -m benchmarks.evidence $(RUN)

install: $(READY)

# The wheel that serves exports without torch. Writing it needs only Python.
runtime:
	PYTHONPATH=src $(PYTHON) -m calibrant.deploy.runtime.wheel dist

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "calibrant needs Python 3.11 or later; try: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@$(KEEP_FAISS_GPU)
	touch $@

gpu: $(READY)
	touch $(WANTS_GPU)
	@$(KEEP_FAISS_GPU) || { rm $(WANTS_GPU) $(READY); exit 1; }

# Writes docs/reference/ from the code.
reference: $(READY)
	$(BIN)/python docs/reference/generate.py

# Writes constraints.txt from what .venv holds.
pins:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
