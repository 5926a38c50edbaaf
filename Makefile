PYTHON ?= python3
BIN := .venv/bin

.PHONY: run smoke test lint docs

run: .venv/.base
	$(BIN)/lightning fit --config configs/long_ctx.yaml

# In a new checkout this runs before the extras are installed, which could hide a fault in the base dependencies.
smoke: .venv/.base
	$(BIN)/lightning fit --config configs/long_ctx.yaml --data.seq_len 128 --trainer.max_steps 1 \
		--trainer.limit_val_batches 2 --trainer.logger.name smoke

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --timeout 600

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
