PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-alfworld lint format

demo: .venv/.train
	$(BIN)/agentgym train quickstart $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-slow: .venv/.dev
	$(BIN)/python -m pytest -m slow $(ARGS)

# ALFWorld compiles a planner for minutes, so it has an environment of its own. Needs AGENTGYM_DATA.
test-alfworld: .venv-alfworld/.installed
	.venv-alfworld/bin/python -m pytest -m alfworld tests/test_alfworld.py tests/test_contract.py tests/test_catalogue.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that the demo installs no more than it needs.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

.venv-alfworld/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-alfworld
	.venv-alfworld/bin/pip install --quiet --constraint constraints.txt --editable '.[alfworld]' \
		hypothesis psutil pytest pytest-asyncio
	touch $@
