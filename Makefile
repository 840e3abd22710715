# Each target first creates the environment that it needs, in .venv.
PYTHON ?= python3
PEERS_PYTHON ?= python3.14
BIN := .venv/bin
# The directory of the public data sets that docs/benchmarks.md lists. If it is unset, their tables are skipped.
DATA ?=

# Tests and benchmarks start many interpreters, and with PYTHONDONTWRITEBYTECODE each would recompile the source.
COMPILE := $(BIN)/python -m compileall -q *.py agents coordinator protocols scenarios

.PHONY: demo install test test-browser test-containers lint bench

demo: install
	$(BIN)/swarmsbl run sinc --report

install: .venv/has-base

# One worker more than cores, because the tests of timeouts mostly sleep. With work stealing, each
# takes consecutive tests, so it seldom repeats a module's fixtures, and none idles at the end.
# The workers share the bytecode of the rewritten assertions.
test: .venv/has-dev
	$(COMPILE)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --dist worksteal -n $$($(BIN)/python -c 'import os; print(min(os.process_cpu_count() + 1, 4))')

# Needs Chromium on the PATH, or its path in CHROMIUM.
test-browser: .venv/has-browser
	$(BIN)/pytest -q -m browser

# Needs Docker for compose, and root, iproute2 and nftables for the network namespaces.
test-containers: .venv/has-dev
	$(BIN)/pytest -q -rs -m containers

# mypy finds the package as `swarmsbl` through the symlink.
lint: .venv/has-dev
	ln -sfn .. .venv/swarmsbl
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs Open MPI for DISROPT, and Python 3.14 for the peers that have no newer build. BENCH=--quick runs only the small cases.
bench: .venv/has-bench .venv/has-peers
	$(COMPILE)
	$(BIN)/python benchmarks/all.py $(BENCH) $(if $(DATA),--data "$(DATA)")

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/has-peers: pyproject.toml | $(BIN)/pip
	$(PEERS_PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install -q --group peers
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
