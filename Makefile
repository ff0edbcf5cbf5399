SHELL := bash
.SHELLFLAGS := -o pipefail -ec
.DELETE_ON_ERROR:

PYTHON_VERSION := $(file < .python-version)
PYTHON ?= python$(PYTHON_VERSION)
PREFIX ?= $(HOME)/.local
VENV := .venv
READY := $(VENV)/.ready
SYSTEM_PATH := $(PATH)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: setup demo test lint docs install-man model quality bench study test-slurm fuzz clean

setup: $(READY)

# The interpreter must come from outside the environment that it replaces.
$(READY): export PATH := $(SYSTEM_PATH)
$(READY): setup.cfg .python-version
	@$(PYTHON) -c '' 2> /dev/null || { echo "$(PYTHON) is missing: install it, for example with" \
	    "'uv python install $(PYTHON_VERSION)', or set PYTHON to its path" >&2; exit 1; }
	$(PYTHON) -m venv --clear $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[simulate,online,alerts,dev]'
	$(VENV)/bin/python -m compileall -q dia_tools
	touch $@

demo: $(READY)
	mkdir -p build/demo
	dia-simulate -o build/demo --seed $(or $(SEED),1)
	cd build/demo && dia-align ref.fits new.fits | dia-subtract --method zackay | dia-detect \
	    | dia-features | dia-classify > candidates.csv
	dia-score build/demo/candidates.csv --truth build/demo/truth.csv

test: $(READY)
	pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	ruff check .
	ruff format --check .
	mypy
	lint-imports

# The man pages and docs/columns.md, from the commands and the column registry.
docs: $(READY)
	python docs/generate.py

install-man:
	install -d "$(PREFIX)/share/man/man1"
	install -m 644 man/man1/*.1 "$(PREFIX)/share/man/man1"

model: $(READY)
	python training/build_model.py

quality: $(READY)
	python -m benchmarks.quality

bench: $(READY)
	python -m benchmarks.speed $(ONLY)

study: $(READY)
	$(MAKE) -f study/Makefile

test-slurm: $(READY)
	pytest --quiet tests/slurm/check_slurm.py tests/study/check_array.py

fuzz: $(READY)
	python tests/fuzz/run.py

clean:
	rm -rf build dist
