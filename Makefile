PYTHON ?= python3
BIN := .venv/bin
PREVIOUS_CASES := placement volumes preemption wakeups failover versions

# The tests start Berth hundreds of times, which is slow without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-cluster test-containers test-previous lint

install: .venv/installed

define create_venv
@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Berth needs Python 3.11 or newer: try make PYTHON=python3.11")'
$(PYTHON) -m venv .venv
endef

.venv/installed: pyproject.toml constraints.txt
	$(create_venv)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/installed-for-demo

# The quickest way to a first run: no development tools, and bytecode only for what is imported.
.venv/installed-for-demo: pyproject.toml constraints.txt
	$(create_venv)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable .
	@touch $@

demo: .venv/installed-for-demo
	$(BIN)/berth demo

# Each process has servers of its own, and a file's tests share replicas.
test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Real kubelets, in namespaces of their own. Needs root and cgroup v1, and names what else it lacks.
test-cluster: install
	$(BIN)/python -m tests.kubelets

# Needs Docker, or root and podman.
test-containers: install
	$(BIN)/python -m tests.containers

test-previous: install
	$(BIN)/pytest --previous-kubernetes $(PREVIOUS_CASES:%=tests/e2e/test_cases_%.py)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
