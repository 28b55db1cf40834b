PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install programs serve test test-slow test-interop test-install dashboards chaos simulate lint format bench-footprint bench-sizes bench-failover bench-conversation constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing Baton and its dependencies into .venv"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

programs:
	@tests/install-programs.sh $(BIN)

# make serve ARGS="--unified 1 --port 8080"
serve: install
	@exec $(BIN)/baton serve $(ARGS)

# Three workers, since a test often waits for a process. In their own order the files end on short ones.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

test:
	@$(MAKE) --no-print-directory --jobs 2 lint programs
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

# The clients are large and disagree with constraints.txt, so they get their own environment.
.venv-interop/installed: pyproject.toml
	$(PYTHON) -m venv .venv-interop
	.venv-interop/bin/pip install --quiet --editable '.[dev,interop]'
	@touch $@

test-interop: .venv-interop/installed
	.venv-interop/bin/pytest tests/interop $(ARGS)

test-install: install
	$(BIN)/pytest tests/install $(ARGS)

dashboards: install
	$(BIN)/python -m deploy.grafana.dashboards

CHAOS_S ?= 600
chaos: install
	$(BIN)/python -m tests.chaos $(CHAOS_S)

SEED ?= 0
SEEDS ?= 100000
simulate: install
	$(BIN)/python -m tests.simulation $(SEED) $(SEEDS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install
	$(BIN)/ruff format
	$(BIN)/ruff check --fix --quiet
	$(BIN)/ruff format

bench-footprint: install
	$(BIN)/python -m benchmarks.footprint

bench-sizes: install
	$(BIN)/python -m benchmarks.sizes

bench-failover: install
	$(BIN)/python -m benchmarks.failover

bench-conversation: install
	$(BIN)/python -m benchmarks.conversation

# Pins what is in .venv. Which CUDA libraries torch needs, if any, is left to torch.
constraints:
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|cuda|triton)' | sed 's/+cpu$$//' > constraints.txt
