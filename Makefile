PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UV := $(VENV)/uv.installed
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
EXPORT := $(BIN)/uv export --quiet --python $(BIN)/python --no-hashes --no-header --no-annotate \
	--no-emit-project

.PHONY: help demo test lint install install-benchmarks wheel pins

help:
	@echo "make demo                 run FinBins on a synthetic register"
	@echo "make test                 run the tests; TESTS=path runs some"
	@echo "make lint                 run ruff, mypy and import-linter"
	@echo "make install              install the command as $(BIN)/finbins"
	@echo "make install-benchmarks   also install the peers that benchmarks compare with"
	@echo "make wheel                build dist/finbins-*.whl"
	@echo "make pins                 pin the dependencies of pyproject.toml at their latest releases"

demo: install
	exec $(BIN)/finbins up --demo $(ARGS)

# The tests run one process per core, so each process is limited to one thread.
test: $(VENV)/requirements-dev.installed
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(TESTS)

lint: $(VENV)/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/requirements.installed

install-benchmarks: $(VENV)/requirements-benchmarks.installed

wheel: $(UV)
	$(BIN)/uv build --python $(BIN)/python

pins: $(UV)
	$(BIN)/uv lock --quiet --upgrade --python $(BIN)/python
	$(EXPORT) --no-dev --output-file requirements.txt
	$(EXPORT) --output-file requirements-dev.txt
	$(EXPORT) --group benchmarks --output-file requirements-benchmarks.txt

# Any Python 3 runs the script, which finds or fetches the version in .python-version. It starts
# outside the checkout, where pyenv does not require that version to be installed already.
$(UV): .python-version
	cd / && PYENV_DIR=/ $(PYTHON) "$(CURDIR)/scripts/create_venv.py" "$(abspath $(VENV))"
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv==0.14.1
	@touch $@

$(VENV)/%.installed: %.txt pyproject.toml $(UV)
	$(INSTALL) --requirements $< --editable .
	@touch $@
