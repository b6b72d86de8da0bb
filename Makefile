PYTHON ?= python3
GPU_PYTHON ?= 3.12
BIN := .venv/bin

.PHONY: install demo test lint lint-page bench gpu-wheels gpu-check

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(PIP_FLAGS) -r requirements.txt
	touch $@

demo: install
	$(BIN)/accelerate launch scripts/pretrain_roberta_byol.py

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -q $(FLAGS)

bench: install
	$(BIN)/python -m pip install --quiet -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/speed $(FLAGS)

gpu-wheels: install
	$(BIN)/python benchmarks/gpu/wheels.py --python $(GPU_PYTHON)

# It installs nothing. Without .venv it takes the machine's Python, and what gpu-wheels has fetched.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(FLAGS)

node_modules/installed: package.json package-lock.json
	npm ci --silent --no-audit --no-fund
	touch $@

lint-page: node_modules/installed
	npm run --silent lint

lint: install lint-page
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
