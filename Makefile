# `make quickstart` and `make test` work on a fresh machine with Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
CONSTRAINTS ?= constraints.txt
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint $(CONSTRAINTS)
TORCH := $(shell grep '^torch==' $(CONSTRAINTS))
CORE := equivalence kernels layouts defaults base_models doctor train lora prm stored logic isabelle

.PHONY: install quickstart test test-quick test-oldest lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("prmtrain needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@# Linux's default torch brings several GB of CUDA libraries, which are no use without a GPU.
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		echo "No GPU found; installing the CPU build of torch."; \
		$(PIP) --no-deps '$(TORCH)+cpu' 2>/dev/null \
		|| $(PIP) --no-deps --retries 1 --timeout 20 --index-url $(TORCH_CPU_INDEX) '$(TORCH)+cpu' \
		|| echo "The CPU build is out of reach; using the default build."; \
	fi
	$(PIP) --editable '.[dev]'
	@touch $@

quickstart: install
	$(BIN)/prmtrain train quickstart $(ARGS)

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-quick:
	$(MAKE) test ARGS="-m 'not slow' $(ARGS)"

# The core tests in an environment of its own, where the pins of constraints-oldest.txt replace the usual ones.
test-oldest: .venv-oldest/constraints.txt
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=$< ARGS="$(wildcard $(CORE:%=tests/*/test_%.py)) $(ARGS)"

.venv-oldest/constraints.txt: constraints-oldest.txt constraints.txt
	mkdir -p $(@D)
	awk -F== '!seen[$$1]++' $^ > $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
