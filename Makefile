PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 3
NEWEST_PYTHON ?= 3.15

.PHONY: run test test-newest test-model check bench simulate replay chaos chaos-cluster chaos-ray soak fuzz constraints clean

run: $(VENV)/product  ## The demo
	$(BIN)/tenure demo

test: $(VENV)/everything  ## The whole test suite, with the servers that it needs
	$(BIN)/python -m tests.support.servers
	$(BIN)/python -m pytest -n $(WORKERS) $(ARGS)

test-newest: .venv-newest/installed  ## The turn's own tests on the newest Python; needs micromamba
	.venv-newest/bin/python -m pytest -n $(WORKERS) tests/values tests/turns tests/testing tests/replay $(ARGS)

test-model: $(VENV)/everything  ## A conversation with a real model; needs llama-server on PATH
	$(BIN)/pip install -q -c constraints.txt -e '.[dev,model]'
	$(BIN)/python -m pytest tests/integrations/real_model.py

check: $(VENV)/everything  ## Style, types, import rules and the count of public types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/count_public_types.py tenure 485

bench: .venv-bench/installed  ## Benchmarks beside the peers; ONLY=compare.sqlite picks some
	.venv-bench/bin/python -m benchmarks $(ONLY)

simulate: $(VENV)/everything  ## 250,000 seeds of the simulator; ARGS=--help
	$(BIN)/python -m tests.simulation --seeds 250000 $(ARGS)

replay: $(VENV)/everything  ## 100,000 random programs, killed and replayed, on both event loops
	$(BIN)/python -m tests.replay --seeds 100000 $(ARGS)

chaos: $(VENV)/everything  ## 10,000 actor kills and 200 process kills, for real; ARGS=SEED
	$(BIN)/python -m tests.faults.chaos.big $(ARGS)

chaos-cluster: $(VENV)/everything  ## Three hosts through 500 faults in PostgreSQL, Redis, the network and themselves
	$(BIN)/python -m tests.cluster.chaos

chaos-ray: $(VENV)/everything  ## 100 faults on a three-node Ray cluster
	$(BIN)/python -m tests.on_ray.chaos

soak: $(VENV)/everything  ## Half an hour of load and kills, watching for leaks
	$(BIN)/python -m tests.faults.chaos.soak

fuzz: .venv-fuzz/installed  ## Ten minutes of CPU on each parser; ONLY=imports picks some
	status=0; for target in $(or $(ONLY),frames imports manifests control); do \
		.venv-fuzz/bin/python -m tests.fuzz $$target $(ARGS) || status=1; done; exit $$status

constraints:  ## Pin the newest versions that pyproject.toml allows (needs uv)
	uv pip compile -q --universal --all-extras --python-version 3.11 --no-annotate --no-header \
		pyproject.toml | sed 's/\[.*\]==/==/' > constraints.txt

clean:
	rm -rf $(VENV) .venv-bench .venv-fuzz .venv-newest .cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tenure needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/product: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/everything: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

.venv-newest/installed: pyproject.toml constraints.txt
	rm -rf .venv-newest
	micromamba create -qy -p $(CURDIR)/.venv-newest -c conda-forge python=$(NEWEST_PYTHON) pip
	.venv-newest/bin/python -m pip install -q -c constraints.txt -e '.[postgres,pydantic-ai]' \
		aiohttp anthropic httpx hypothesis openai psutil pytest pytest-asyncio pytest-timeout \
		pytest-xdist requests tiktoken trustme uvloop
	touch $@

.venv-fuzz/installed: pyproject.toml constraints.txt tests/fuzz/requirements.txt
	$(PYTHON) -m venv .venv-fuzz
	.venv-fuzz/bin/pip install -q -c constraints.txt -e '.[extensions]' -r tests/fuzz/requirements.txt
	touch $@

.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -e '.[dev]' -r benchmarks/requirements.txt
	command -v temporal || ! command -v micromamba || \
		micromamba create -qy -p $(CURDIR)/.venv-bench/temporal -c conda-forge temporalio-cli=1.7.0
	! command -v npm || npm install --prefix .venv-bench/restate --ignore-scripts --no-save \
		--no-package-lock --no-audit --no-fund @restatedev/restate-server@1.8.1
	touch $@
