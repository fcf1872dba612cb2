# make demo         run the quick start concurrently and print the task table
# make lab          open the quick start in JupyterLab
# make labextension rebuild the JupyterLab extension into .venv, if its sources changed
# make test         every check: lint, tests, example notebooks, oldest supported kernel
# make quick        lint and the tests not marked slow
# make bench        the benchmarks of docs/performance.md; choose some with BENCH_FLAGS="--only cpu"
# make format       apply ruff's fixes and formatting
#
# Each installs what it needs into .venv first, and again only after pyproject.toml changes.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2

BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest
PARALLEL := -n $(JOBS) --dist loadgroup
OLDEST := $(VENV)/oldest
WITH_OLDEST := PYTHONPATH="$(abspath $(OLDEST))"

.PHONY: bench demo lab labextension test quick lint format test-suite test-notebooks test-oldest
.NOTPARALLEL:

demo: $(VENV)/.installed-examples
	$(BIN)/gpucells run example_notebooks/quick_start.ipynb

# Without Node.js the notebook still opens, after a line that says what is missing.
lab: $(VENV)/.installed-lab
	-$(BIN)/python hatch_build.py
	$(BIN)/jupyter lab $(LAB_FLAGS) example_notebooks/quick_start.ipynb

labextension: $(VENV)/.installed-dev
	$(BIN)/python hatch_build.py

test: lint test-suite test-notebooks test-oldest

quick: lint
	$(PYTEST) $(PARALLEL) -m "not slow"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python hatch_build.py --packages-only
	cd labextension && npm run lint

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(BENCH_FLAGS)

test-suite: labextension
	$(PYTEST) $(PARALLEL)

test-notebooks: $(VENV)/.installed-dev
	$(PYTEST) --nbval --nbval-current-env example_notebooks
	$(PYTEST) --nbval --nbval-current-env --gpucells example_notebooks

test-oldest: $(VENV)/.installed-dev $(OLDEST)/.installed
	$(WITH_OLDEST) $(BIN)/python -c "import IPython, ipykernel; \
	    assert (IPython.version_info[0], *ipykernel.version_info[:2]) == (8, 6, 29)"
	$(WITH_OLDEST) $(PYTEST) $(PARALLEL) tests/test_cell_behaviour.py tests/test_stopping.py

# pip arrives last, so an environment that was left half made is made again.
$(BIN)/pip:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) \
	    or sys.exit('gpucells needs Python 3.11 or newer. Name one: make PYTHON=python3.11 ...')"
	$(PYTHON) -m venv $(VENV)

# The stem is the extra to install. Building matplotlib's font cache now keeps its notice about that
# out of the first notebook's output, where nbval would count it as a difference.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) --editable ".[$*]" hatchling
	$(BIN)/python -c "import matplotlib.font_manager"
	touch $@

# A folder put ahead of the environment's own packages, so that torch is not installed a second time.
$(OLDEST)/.installed: pyproject.toml | $(BIN)/pip
	rm -rf $(OLDEST)
	$(PIP_INSTALL) --no-warn-conflicts --target $(OLDEST) "ipykernel==6.29.*" "ipython==8.*"
	touch $@
