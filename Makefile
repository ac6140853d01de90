PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# `make gpu` needs nothing installed but the dependencies: it takes .venv if there is one, else $(PYTHON).
CHECKOUT := PYTHONPATH=.:kernels:reference$${PYTHONPATH:+:$$PYTHONPATH} $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON))
OUT ?= results
GPU_TESTS := tests/rotloss tests/rotbench/checks tests/rotbench/timing
PARALLEL := -q -n auto --maxprocesses 4
# pip does not compile the dependencies, because only a small part of them is used. Python caches that part.
unexport PYTHONDONTWRITEBYTECODE
saved = --json $(OUT)/$(1).json --markdown $(OUT)/$(1).md

.PHONY: verify test lint docs integrations gate results gpu

verify: $(READY)
	$(BIN)/rotbench verify
	$(BIN)/rotbench speed --tsize 50

# Triton chooses its interpreter when it is imported, so the tests of its kernels need a run of their own.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) --dist worksteal
ifeq ($(shell uname),Linux)
	OMP_NUM_THREADS=1 TRITON_INTERPRET=1 $(BIN)/pytest $(PARALLEL) --dist worksteal -k interpreter tests/rotloss
endif

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into site/. A broken link or a wrong docstring fails the build.
docs: $(READY)
	$(BIN)/mkdocs build --strict

integrations: $(READY)
	OMP_NUM_THREADS=1 tests/rotloss/integrations/run $(PARALLEL) --dist loadfile

gate: $(READY)
	.ci/gate $(BASE)

results: $(READY)
	tools/results $(PARTS)

gpu:
	@$(CHECKOUT) -c "import click, llvmlite, pytest, rich, shapely, torch, triton" 2>&1 | tail -n 1 | \
		{ ! sed 's/$$/: install it, or unpack its wheel into a folder on PYTHONPATH/' | grep .; }
	@$(CHECKOUT) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu needs a GPU that PyTorch can see')"
	@mkdir -p $(OUT)
	@failed=0; \
	$(CHECKOUT) -m pytest -q -o addopts= -m gpu $(GPU_TESTS) > $(OUT)/gpu-tests.txt || failed=1; tail -n 20 $(OUT)/gpu-tests.txt; \
	$(CHECKOUT) -m rotbench verify --thorough --backend triton --device cuda $(call saved,gpu-verify) || failed=1; \
	$(CHECKOUT) -m rotbench speed --device cuda --tsize 50 --batch 512,65536,4194304 $(call saved,gpu-speed) || failed=1; \
	$(CHECKOUT) -m rotbench speed --device cuda --loss eel --batch 65536 --against eager,compile $(call saved,gpu-compile) || failed=1; \
	exit $$failed

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
