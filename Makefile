PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
# These load torch, Ray, a browser or many processes.
SLOW_TESTS := compat compatibility distributed encoders models/engine models/test_local_model.py \
	models/test_tiny_models.py models/openai_api/test_dispatcher.py models/openai_api/test_end_to_end.py \
	reports/test_report_in_browser.py synthesis/test_synthesize.py test_cli.py

.PHONY: demo keywords lint quick test

demo: .venv/local.installed
	$(BIN)/eyechart demo

keywords: .venv/dev.installed
	$(BIN)/python tools/generate_keywords.py

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

quick: .venv/dev.installed
	$(BIN)/ruff check .
	$(PYTEST) -m "not slow" $(addprefix --ignore=tests/,$(SLOW_TESTS))

test: lint
	$(PYTEST)

.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
