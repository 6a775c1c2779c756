# Each target sets up .venv first. It sees the packages of $(PYTHON), so a torch or Triton that is
# already there is used as it is, and nothing outside .venv changes.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV := .venv
RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest -n auto --maxprocesses 12 --dist worksteal

.PHONY: demo test test-sweeps test-all lint bench

demo: $(VENV)/hf.installed
	$(RUN) examples/demo.py

test: $(VENV)/test.installed
	$(PYTEST) -m "not sweep" $(ARGS)

test-sweeps: $(VENV)/test.installed
	$(PYTEST) -m sweep $(ARGS)

test-all: test test-sweeps

lint: $(VENV)/lint.installed
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: $(VENV)/bench.installed
	$(RUN) -m benchmarks $(ARGS)

$(VENV)/%.installed: pyproject.toml
	$(PYTHON) scripts/install.py $(VENV) $* '$(TORCH)'
	touch $@
