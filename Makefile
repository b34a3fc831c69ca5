PYTHON ?= python3
BIN := .venv/bin
export FASTMCP_CHECK_FOR_UPDATES := off

.PHONY: demo test test-models lint docs peers bench soak

.venv/.demo: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/.test: .venv/.demo requirements/test.txt
	$(BIN)/pip install -q -e ".[all]" -r requirements/test.txt
	touch $@

.peers/old-mcp/.done: requirements/old-mcp.txt
	$(PYTHON) -m venv .peers/old-mcp
	.peers/old-mcp/bin/pip install -q -r $<
	touch $@

# Without npm there are no Node peers, and their tests skip.
tests/%/node_modules/.done: tests/%/package.json
	if command -v npm >/dev/null; then cd $(<D) && npm install --silent $(NPM_OPTIONS) --no-package-lock && touch node_modules/.done; fi

# The hosts need none of their install scripts.
tests/hosts/node_modules/.done: NPM_OPTIONS := --ignore-scripts

peers: .peers/old-mcp/.done $(patsubst %/package.json,%/node_modules/.done,$(wildcard tests/*/package.json))

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.test peers
	$(BIN)/pytest -n 2 --dist loadfile --ignore tests/models $(ARGS)

test-models: .venv/.test peers
	bash tests/models/setup.sh
	$(BIN)/pytest tests/models

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.test
	$(BIN)/python -m manual.tables

bench:
	bash bench/setup.sh
	.peers/bench/bin/python -m bench $(ARGS)

soak: .venv/.test peers
	$(BIN)/python -m soak $(ARGS)
