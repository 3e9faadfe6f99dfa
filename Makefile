PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PEER ?= localhost:8100
BIN := .venv/bin
STUBS ?= .

.PHONY: run test test-models test-deploy soak bench check-gpu bench-gpu docs lint stubs check-stubs

run: .venv/installed
	$(BIN)/baton serve $(MODEL)

test: .venv/installed
	$(BIN)/python -m tests.models
	tests/sealed $(BIN)/pytest

test-models: .venv/installed
	$(BIN)/python -m tests.models
	tests/sealed $(BIN)/pytest -m slow

# Needs root, and the programs that .ci/run installs.
test-deploy: .venv/installed
	tests/sealed $(BIN)/pytest -m deploy

soak: .venv/installed
	tests/sealed $(BIN)/python -m tests.soak

# Beside the llama.cpp server at PEER; docs/performance.md says how to start it.
bench: .venv/installed
	$(BIN)/python -m benchmarks.peer $(PEER)

check-gpu: .venv/installed
	tests/sealed $(BIN)/python -m tests.gpu

bench-gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu

docs: .venv/installed
	$(BIN)/python -m baton.config.reference docs/config.md

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# An old protoc, kept apart: what it writes loads on every protobuf and grpcio that Baton supports.
.venv/protoc/installed:
	$(PYTHON) -m venv .venv/protoc
	.venv/protoc/bin/pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
	touch $@

stubs: .venv/protoc/installed
	.venv/protoc/bin/python -m grpc_tools.protoc -Iproto --python_out=$(STUBS) --pyi_out=$(STUBS) \
		--grpc_python_out=$(STUBS) proto/baton/*.proto

check-stubs:
	mkdir -p build/stubs
	$(MAKE) stubs STUBS=build/stubs
	for stub in build/stubs/baton/*; do cmp $$stub baton/$$(basename $$stub) || exit 1; done
