# Ray has no build for a later one yet.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
# Installed first, so that it can be swapped for another build: make TORCH="torch --index-url ..."
# It is the latest that llmcompressor takes.
TORCH ?= torch==2.15.0
BIN := $(VENV)/bin

.PHONY: demo test-fast test test-all lint bench

demo: $(VENV)/.pluton
	$(BIN)/pluton run nano --out runs/nano

FAST_TESTS := $(addprefix tests/,core data chat rewards model/test_model.py train/test_trainer.py \
	engine/test_engine.py rl/test_grpo.py envs/test_envs.py envs/test_math.py \
	recipe)

test-fast: SELECTION := -m "not (slow or gpu or ray or sandbox or download or manual)" $(FAST_TESTS)
test: SELECTION := -m "not (slow or manual)"
test-all: SELECTION := -m "not manual"

# Compiled first, as tests start many processes, which may not be allowed to write bytecode.
test-fast test test-all: $(VENV)/.dev
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 $(BIN)/pytest -n logical --maxprocesses 4 --dist worksteal $(SELECTION)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For options: make bench ARGS="--only grpo"
bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.cpu.suite $(ARGS)

$(VENV)/.pluton: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.pluton
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
