PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# By default, the versions of the engines that gave the stored results.
VLLM ?= $(shell awk '/^. versions/ {print $$5}' fixtures/engines/results.tsv)
SGLANG ?= $(shell awk '/^. versions/ {print $$6}' fixtures/engines/results.tsv)
OLDER_TRANSFORMERS ?= $(shell awk '/^. versions/ {print $$3}' fixtures/engines/results.tsv)
VLLM_READY := .engines/vllm/ready-$(VLLM)-$(OLDER_TRANSFORMERS)
SGLANG_READY := .engines/sglang/ready-$(SGLANG)

# Without cached bytecode, each subprocess that a test starts would compile the package again.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo quick test sweeps macos arm install lint ruff imports mypy pytest engines other-engines new-model tables gate granite blackwell readme fine-tune

demo: $(VENV)/.demo
	$(BIN)/qconvert quantize fixtures/tiny-llama --scheme fp8-block128 -o .demo/tiny-llama-fp8 --overwrite
	$(BIN)/qconvert verify .demo/tiny-llama-fp8 --against fixtures/tiny-llama --report .demo/report.html

quick: ruff
	$(PYTEST) --quick

# mypy uses the time in which tests wait for a server or a subprocess.
test: ruff imports
	$(MAKE) --no-print-directory -j2 mypy pytest

sweeps:
	QCONVERT_WHOLE_SWEEPS=1 $(MAKE) test

macos: install
	PYTHONPATH=$(CURDIR)/tests/macos $(PYTEST)

arm: install
	$(BIN)/python -m tools.processors .demo/processors $(ARGS)

lint: ruff imports mypy

ruff: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

imports: install
	$(BIN)/lint-imports

mypy: install
	$(BIN)/mypy

pytest: install
	$(PYTEST)

engines: install $(VLLM_READY) $(SGLANG_READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m tools.conformance .engines/vllm/bin/python .engines/sglang/bin/python $(ARGS)

other-engines: install
	OMP_NUM_THREADS=1 $(BIN)/python -m tools.conformance.others
	OMP_NUM_THREADS=1 $(BIN)/python -m tools.conformance.mlx_variations

new-model: install $(VLLM_READY)
	$(BIN)/python -m tools.conformance.new_model .engines .demo/new-model

$(VLLM_READY): tools/conformance/install.sh
	PYTHON=$(PYTHON) tools/conformance/install.sh vllm $(VLLM) .engines/vllm transformers==$(OLDER_TRANSFORMERS)
	rm -f .engines/vllm/ready-* && touch $@

$(SGLANG_READY): tools/conformance/install.sh
	PYTHON=$(PYTHON) tools/conformance/install.sh sglang $(SGLANG) .engines/sglang
	rm -f .engines/sglang/ready-* && touch $@

tables: install
	$(BIN)/python -m tools.tables.census
	$(BIN)/python -m tools.tables.expected
	$(BIN)/python -m tools.tables.task_heads
	$(BIN)/python -m tools.tables.config_defaults $(TRANSFORMERS_4)

gate: install
	$(BIN)/python -m tools.gate.__main__ .demo/gate $(RELEASES)

granite: install $(VLLM_READY)
	$(BIN)/python -m benchmarks.granite .engines/vllm/bin/python

blackwell: install $(VLLM_READY)
	$(BIN)/python -m benchmarks.blackwell .engines/vllm/bin/python .demo/blackwell $(ARGS)

readme: install
	$(BIN)/python -m benchmarks.readme_commands HuggingFaceTB/SmolLM2-1.7B-Instruct

fine-tune: install
	$(BIN)/python -m benchmarks.fine_tune .demo/fine-tune

install: $(VENV)/.development

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e . $$(grep '^torch==' requirements-dev.txt)
	touch $@

$(VENV)/.development: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@ $(VENV)/.demo
