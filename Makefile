PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint format

demo: .venv/.train
	$(BIN)/agentgym train quickstart $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest $(ARGS)

test-slow: .venv/.dev
	$(BIN)/python -m pytest -m slow $(ARGS)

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
