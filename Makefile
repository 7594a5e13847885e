# Each target sets up what it needs in .venv, from a bare clone with Python 3.14 or later.

# The tests need h5py, which has no build for Python 3.15 yet.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
VENV ?= .venv
BIN := $(VENV)/bin

LOWEST := $(VENV)/lowest
# The workers fill the cores, so BLAS gets one thread.
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist worksteal
ONE_THREAD := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1
TESTS_WITH_FRAMES = $(shell grep -rlE '^ *(import|from) (pandas|polars)' tests --include='test_*.py')

.PHONY: demo test test-sklearn test-lowest lint

demo: $(VENV)/.core
	$(BIN)/nearpage demo

# Compiling first saves each worker from doing so.
test: $(VENV)/.test
	$(BIN)/python -c "import engine; engine.warmup()"
	$(ONE_THREAD) $(BIN)/python $(PYTEST) $(ARGS)

# scikit-learn's own tests of its neighbours estimators, run on ours.
test-sklearn: $(VENV)/.test
	$(BIN)/python -m tools.sklearn_tests $(ARGS)

# On the lowest versions that pyproject.toml allows. Only the tests that import pandas or Polars get them.
test-lowest: $(LOWEST)/plain/.ready $(LOWEST)/frames/.ready
	$(LOWEST)/plain/bin/python -c "import engine; engine.warmup()"
	$(ONE_THREAD) $(LOWEST)/plain/bin/python $(PYTEST) $(addprefix --ignore=,$(TESTS_WITH_FRAMES)) $(ARGS); plain=$$?; \
	$(ONE_THREAD) $(LOWEST)/frames/bin/python $(PYTEST) $(TESTS_WITH_FRAMES) $(ARGS) && exit $$plain

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

$(VENV)/.created:
	@$(PYTHON) -c "import sys; sys.exit('nearpage needs Python 3.14 or later: try make PYTHON=python3.14' if sys.version_info < (3, 14) else 0)"
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.core: pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.test: pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[test]"
	@touch $@ $(VENV)/.core

$(BIN)/uv: $(VENV)/.created
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	@touch $@

$(LOWEST)/frames/.ready: FRAMES := pandas polars
$(LOWEST)/frames/.ready: EXTRAS := --extra pandas
$(LOWEST)/%/.ready: pyproject.toml $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip compile --quiet --python $(@D) --resolution lowest-direct --only-binary :all: \
		--extra hdf5 --extra plot --extra dask $(EXTRAS) pyproject.toml > $(@D)/lowest.txt
	$(BIN)/uv pip install --quiet --python $(@D) -r $(@D)/lowest.txt --editable . pytest pytest-xdist hypothesis $(FRAMES)
	@touch $@
