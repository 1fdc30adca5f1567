PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
SHELL_SCRIPTS = scripts/*.sh tests/bed/slurm-bed .ci/run

.PHONY: help setup demo test lint clean

help:
	@echo "make setup   install launcher into $(VENV)"
	@echo "make demo    build ray-cpu and estimate pi on a local cluster"
	@echo "make test    run the tests; ARGS='-k word' goes to pytest"
	@echo "make lint    ruff, mypy and shellcheck"

setup: $(VENV)/.installed

demo: setup
	$(BIN)/launcher up --site local --env ray-cpu -- python examples/pi.py

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck --external-sources $(SHELL_SCRIPTS)

clean:
	rm -rf $(VENV) dist

# Debian's Python cannot put pip into a new environment by itself, but its pip can.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "launcher needs Python 3.10 or newer: set PYTHON=")'
	$(PYTHON) -m venv $(VENV) >/dev/null || \
	  { $(PYTHON) -m venv --without-pip $(VENV) && $(PYTHON) -m pip --python $(BIN)/python install -q pip; } || \
	  { echo "$(PYTHON) has neither venv nor pip: install python3-venv, or set PYTHON=" >&2; exit 1; }

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]'
	@touch $@ $(VENV)/.installed
