# make demo         run the quick start concurrently and print the task table
# make lab          open the quick start in JupyterLab
# make labextension rebuild the JupyterLab extension into .venv, if its sources changed
# make test         what CI runs: lint, the tests less most repeats, example notebooks, and the next three
# make test-oldest  part of the tests on Python 3.12, torch 2.11 and Colab's Jupyter (tests/versions)
# make test-newest  the same on Python 3.14 and the newest torch and Jupyter
# make test-threaded the generated notebooks and the stress tests on free-threaded Python 3.14, without the GIL
# make test-all     the same as `make test`, with every repeat
# make quick        lint, and a few tests of each package
# make tutorials    ten notebooks like the libraries' tutorials, with real models, against their plain runs
# make differential 21,000 generated notebooks against their plain runs; choose others with SEED=2
# make bench        the benchmarks of docs/performance.md; choose some with BENCH_FLAGS="--only cpu"
# make gpu-check    the tests and the benchmark on a real GPU (docs/hardware.md); choose some with PARTS=ipc
# make format       apply ruff's fixes and formatting
#
# Each installs what it needs into .venv first, and again only after pyproject.toml changes. But gpu-check
# installs nothing, and uses PYTHON as it is.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
SEED ?= 1

BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest
PARALLEL := -n $(JOBS) --dist loadgroup
UV := $(BIN)/uv
ENDS := $(VENV)/ends
RELEASE_oldest := 3.12
RELEASE_newest := 3.14
RELEASE_threaded := 3.14t
# For conda-forge.
PACKAGE_oldest := python=$(RELEASE_oldest)
PACKAGE_newest := python=$(RELEASE_newest)
PACKAGE_threaded := python-freethreading=$(RELEASE_newest)

# Which tests run: see tests/harness/selection.py.
SUITE := --select=ci
SUITE_oldest := --select=ends
SUITE_newest := --select=newest
SUITE_threaded := --select=threaded

.PHONY: tutorials differential gpu-check bench demo lab labextension quick lint format install bytecode
.PHONY: test test-all test-suite test-notebooks test-oldest test-newest test-threaded
.NOTPARALLEL:

demo: $(VENV)/.installed-examples
	$(BIN)/gpucells run example_notebooks/quick_start.ipynb

# Without Node.js the notebook still opens, after a line that says what is missing.
lab: $(VENV)/.installed-lab
	-$(BIN)/python hatch_build.py
	$(BIN)/jupyter lab $(LAB_FLAGS) example_notebooks/quick_start.ipynb

labextension: $(VENV)/.installed-dev
	$(BIN)/python hatch_build.py

test: install lint test-suite test-notebooks test-oldest test-newest test-threaded

test-all:
	$(MAKE) test SUITE= SUITE_threaded=--select=threaded-unsampled \
	    SUITE_oldest=--select=ends-unsampled SUITE_newest=--select=ends-unsampled

quick: lint bytecode
	$(PYTEST) $(PARALLEL) --select=quick -m "not slow"

# Downloads keep no core busy, so the ends' packages are installed meanwhile.
install: $(UV)
	printf '%s\n' $(VENV)/.installed-dev "$(patsubst %,$(ENDS)/%/.pinned,oldest newest threaded)" \
	    | xargs -L 1 -P 2 $(MAKE)

# Under PYTHONDONTWRITEBYTECODE, every kernel and worker would otherwise compile gpucells anew.
bytecode: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q gpucells tests/harness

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

bench: $(VENV)/.installed-bench $(ENDS)/threaded/.installed
	$(BIN)/python -m benchmarks $(BENCH_FLAGS)

differential: $(VENV)/.installed-dev
	for part in $$(seq 7); do printf "%s 1000 $(SEED).$$part\n" notebook own_module undescribed; done \
	    | xargs -L 1 -P 4 $(BIN)/python tests/campaign.py

tutorials: bytecode
	$(PYTEST) $(PARALLEL) tests/e2e/test_tutorials.py

gpu-check:
	$(PYTHON) tests/gpu_check.py $(PARTS)

test-suite: labextension bytecode
	$(PYTEST) $(PARALLEL) $(SUITE)

test-notebooks: $(VENV)/.installed-dev
	$(PYTEST) -n $(JOBS) --dist loadscope --nbval --nbval-current-env example_notebooks
	$(PYTEST) -n $(JOBS) --dist loadscope --nbval --nbval-current-env --gpucells example_notebooks

# uv compiles no bytecode, so Python must be allowed to keep it, or every kernel would compile torch anew.
test-oldest test-newest: test-%: $(ENDS)/%/.installed
	PYTHONDONTWRITEBYTECODE= $(ENDS)/$*/bin/python -m pytest $(PARALLEL) $(SUITE_$*)

# Most of the generated notebooks run in the campaign, which is faster than a kernel. Without PYTHON_GIL,
# importing triton would turn the GIL back on.
test-threaded: $(ENDS)/threaded/.installed
	printf '%s 40 $(SEED)\n' notebook own_module undescribed \
	    | PYTHON_GIL=0 PYTHONDONTWRITEBYTECODE= xargs -L 1 -P $(JOBS) $(<D)/bin/python tests/campaign.py
	PYTHON_GIL=0 PYTHONDONTWRITEBYTECODE= GPUCELLS_NOTEBOOKS=20 \
	    $(<D)/bin/python -m pytest $(PARALLEL) $(SUITE_threaded)

# pip arrives last, so an environment that was left half made is made again.
$(BIN)/pip:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) \
	    or sys.exit('gpucells needs Python 3.11 or newer. Name one: make PYTHON=python3.11 ...')"
	$(PYTHON) -m venv $(VENV)

# The stem is the extra to install. Building matplotlib's font cache now keeps its notice about that
# out of the first notebook's output, where nbval would count it as a difference.
$(VENV)/.installed-%: pyproject.toml | $(UV)
	$(UV) pip install --quiet --python $(VENV) --compile-bytecode --editable ".[$*]" hatchling
	$(BIN)/python -c "import matplotlib.font_manager"
	touch $@

$(UV): | $(BIN)/pip
	$(PIP_INSTALL) uv

# The imports at the end leave their bytecode, and matplotlib's font cache.
.PRECIOUS: $(ENDS)/%/.pinned
$(ENDS)/%/.pinned: pyproject.toml tests/versions/%.txt tests/versions/common.txt | $(UV)
	rm -rf $(@D) $(@D)-python
	if command -v micromamba >/dev/null; then \
	    micromamba create --yes --quiet --prefix $(abspath $(@D)-python) \
	        --override-channels --channel conda-forge $(PACKAGE_$*); \
	fi
	PATH="$(abspath $(@D)-python)/bin:$$PATH" \
	    $(UV) venv --no-python-downloads --python python$(RELEASE_$*) $(@D)
	$(UV) pip install --quiet --python $(@D) --requirements tests/versions/$*.txt
	PYTHONDONTWRITEBYTECODE= $(@D)/bin/python -c "import matplotlib.pyplot, pandas, sklearn, torch._dynamo"
	touch $@

PINS_threaded := tests/versions/newest.txt
$(ENDS)/threaded/.pinned: $(PINS_threaded)

# gpucells is installed second and without the pins, as a user would. grep lists any pin that this replaced.
$(ENDS)/%/.installed: $(ENDS)/%/.pinned
	$(UV) pip install --python $(@D) --editable .
	! grep -h == $(PINS_$*) tests/versions/$*.txt | grep -vFx "$$($(UV) pip freeze --python $(@D))"
	touch $@
