ENV := .venv
PYTHON := $(ENV)/bin/python
# The interpreter that creates the environment.
BASE_PYTHON ?= python$(shell cat .python-version)

# DATA reaches the demo through the environment, so a folder's name is never read as shell code.
override DATA := $(value DATA)
export DATA

.PHONY: demo test lint env

demo: env
	$(PYTHON) -m detr2proj demo $${DATA:+"--data=$$DATA"}

# The tests' models are too small to gain from threads, so two processes take one each.
test: env
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q --numprocesses 2 --dist worksteal

lint: env
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(ENV)/bin/lint-imports --no-cache

env: $(ENV)/.installed

$(ENV)/bin/pip:
	@command -v $(BASE_PYTHON) >/dev/null || { \
	  echo "$(BASE_PYTHON) is not on PATH. Install it, or run make with BASE_PYTHON=/path/to/python."; exit 1; }
	$(BASE_PYTHON) -m venv $(ENV)

$(ENV)/.installed: pyproject.toml | $(ENV)/bin/pip
	$(PYTHON) -m pip install --quiet --editable '.[dev]'
	$(PYTHON) -m detr2proj install-detectron2
	touch $@
