PYTHON ?= python3
BIN := .venv/bin
# Upstream's services and clients do not run on Python 3.15.
PEER_PYTHON := .peers/python3.14
CHECK_VERSION := 'import sys; sys.version_info >= (3, 15) or sys.exit("Splice requires Python 3.15 or later, and %s is %d.%d. \
Run make with PYTHON=python3.15." % (sys.executable, *sys.version_info[:2]))'
# The tests start hundreds of processes, each of which would compile all of Splice again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: .venv/ready
	$(BIN)/splice demo

test: .venv/ready
	$(BIN)/pytest -q -n 3

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --config-file plugins/nova/pyproject.toml
	$(BIN)/lint-imports

# Such as bench-binding, for benchmarks/binding.py. Those beside a peer are defined with its tests.
bench-%: .venv/ready
	$(BIN)/python -m benchmarks.$*

.venv/ready: pyproject.toml requirements.txt
	@$(BIN)/python -c $(CHECK_VERSION) 2>/dev/null || { $(PYTHON) -c $(CHECK_VERSION) && $(PYTHON) -m venv --clear .venv; }
	$(BIN)/python -m pip install -q -r requirements.txt -e .
	touch $@

# A link to an older interpreter, such as .peers/python3.14.
.peers/python3.%:
	sh tests/install_python.sh 3.$* $@

include $(wildcard tests/*/targets.mk)
