PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-oldest lint reference

demo: .venv/installed
	$(BIN)/headshear edit HuggingFaceTB/SmolLM2-135M --low-rank 0.5 --rope-band low --rope-gain 0.9 --top-n 64 --renormalize \
		--seq-len 256 --set perplexity.samples=8 --ablate -o out --overwrite

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

# The contract suite on the oldest releases that pyproject.toml allows.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint constraints.txt torch
	.venv-oldest/bin/pip install --quiet . pytest hypothesis 'transformers==5.16.*' huggingface_hub==1.31.0
	.venv-oldest/bin/pytest -q tests/editors/test_contract.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/installed
	$(BIN)/python docs/reference/generate.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
