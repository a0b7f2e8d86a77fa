# Each target builds its own environment. Choose another Python with, for example,
#   make test PYTHON=python3.15 VENV=.venv315
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# JAX loads the CUDA plugin wherever it is installed, so the plugin gets a separate environment.
CUDA_VENV ?= $(VENV)-cuda
# The oldest Python and JAX on which a checkout must run.
SMOKE_PYTHON ?= python3.12
SMOKE_JAX = 0.11.2
SMOKE_VENV ?= $(VENV)-smoke
# For benchmark peers that cannot be installed on Python 3.15.
PEERS_PYTHON ?= python3.11
PEERS_VENV ?= $(VENV)-peers

# pyenv only exposes the versions that are named. Without pyenv this has no effect.
ANY_PYTHON = PYENV_VERSION=3.12:3.11
# Beside other workers, BLAS threads spend their time waiting for each other.
TEST_ENV = OPENBLAS_NUM_THREADS=1
# Each compilation allocates and frees about 100 MB in small blocks. With these settings glibc caches
# the blocks and keeps the pages, instead of faulting them in again. Other C libraries ignore them.
TEST_ENV += GLIBC_TUNABLES=glibc.malloc.tcache_count=60000:glibc.malloc.mxfast=0:glibc.malloc.top_pad=134217728:glibc.malloc.hugetlb=1
PYTEST = $(TEST_ENV) $(BIN)/python -m pytest -n auto

.PHONY: demo test test-slow test-all test-smoke test-gpu-compile
.PHONY: lint docs notebooks bench bench-surface gpu

demo: $(VENV)/has-jaxfit
	$(BIN)/python -m jaxfit

test: $(VENV)/has-test
	$(PYTEST) -m "not slow and not exhaustive and not gpu_compiler" $(ARGS)

test-slow: $(VENV)/has-test $(VENV)/has-notebooks
	$(PYTEST) -m "slow and not exhaustive and not gpu_compiler" $(ARGS)

test-all: $(VENV)/has-test $(VENV)/has-notebooks
	$(PYTEST) -m "not gpu_compiler" --optimized $(ARGS)

test-smoke: $(SMOKE_VENV)/has-requirements
	$(TEST_ENV) $(SMOKE_VENV)/bin/python -m pytest -n auto -m smoke $(ARGS)

test-gpu-compile:
	$(MAKE) VENV=$(CUDA_VENV) $(CUDA_VENV)/has-test $(CUDA_VENV)/has-cuda
	JAX_PLATFORMS=cpu $(TEST_ENV) $(CUDA_VENV)/bin/python -m pytest -n auto -m gpu_compiler $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/has-docs
	$(BIN)/python -m mkdocs build --strict

notebooks: $(VENV)/has-notebooks
	$(BIN)/python notebooks/refresh.py $(ARGS)

docs/picture.jpg: docs/tools/picture.py | $(VENV)/has-notebooks
	$(BIN)/python $<

# These two variables, where set, pin NumPy to a slow BLAS kernel, which is unfair to the peers.
FAIR = env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE

bench bench-surface: export JAXFIT_PEERS ?= $(abspath $(PEERS_VENV))/bin/python

bench: $(VENV)/has-bench $(PEERS_VENV)/has-requirements
	$(FAIR) $(BIN)/python -m benchmarks $(ARGS)

bench-surface: $(VENV)/has-bench $(PEERS_VENV)/has-requirements
	$(FAIR) $(BIN)/python -m benchmarks.surface $(ARGS)

# For a machine with an NVIDIA GPU. JAX_PLATFORMS makes it an error if JAX does not find one.
gpu: export JAX_PLATFORMS = cuda,cpu
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu: $(VENV)/has-cuda
	$(MAKE) --keep-going test-all bench-surface bench

# pip rejects jaxfit on this Python, so install only its dependencies. pytest imports the checkout.
$(SMOKE_VENV)/has-requirements: pyproject.toml
	$(ANY_PYTHON) $(SMOKE_PYTHON) -m venv $(SMOKE_VENV)
	$(SMOKE_VENV)/bin/python -c 'import tomllib; \
	  project = tomllib.load(open("$<", "rb"))["project"]; \
	  print(*project["dependencies"], *project["optional-dependencies"]["test"], sep="\n")' \
	  > $(SMOKE_VENV)/requirements.txt
	$(SMOKE_VENV)/bin/python -m pip install --quiet jax==$(SMOKE_JAX) -r $(SMOKE_VENV)/requirements.txt
	touch $@

# Without that Python, the benchmarks run without these peers.
$(PEERS_VENV)/has-requirements: benchmarks/peers/requirements.txt
	if $(ANY_PYTHON) $(PEERS_PYTHON) -m venv $(PEERS_VENV); then \
	  $(PEERS_VENV)/bin/python -m pip install --quiet -r $< && touch $@; \
	fi

$(VENV)/has-jaxfit: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-%: $(VENV)/has-jaxfit
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
