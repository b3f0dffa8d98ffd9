PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt $(PIP_FLAGS)

.PHONY: demo test test-quick operators lint format tools

demo: .venv/installed
	$(BIN)/modelbuild build //deploy:arm

test: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH:$(CURDIR)/.venv/tools/bin" $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -ra

# The engine's tests, and one tiny model from its checkpoint to a library.
test-quick: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -n 2 -m 'not slow' tests/project/test_tiny_model.py tests/modelbuild

# ONNX's node tests, through libraries. It rewrites the tables of docs/operators.md.
operators: .venv/installed-dev
	PYTHONPATH=tests $(BIN)/python -m compiler.conformance --write

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/installed-dev
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

# An S3 server and a workflow linter, for the tests that use them.
tools: .venv/tools/bin/minio

.venv/tools/bin/minio:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/tools" --channel conda-forge minio-server actionlint

# The pip that comes with Python 3.11 takes minutes to choose among the index's wheels.
.venv/created:
	$(PYTHON) -m venv .venv
	$(INSTALL) pip
	touch $@

# OpenVINO is a peer in `bench`. Its dependencies are NumPy, and telemetry.
.venv/installed: EXTRAS :=
.venv/installed-dev: EXTRAS := [cuda,dask,dev,hub,s3]
.venv/installed .venv/installed-dev: pyproject.toml constraints.txt | .venv/created
	$(INSTALL) torch==2.13.0 --editable '.$(EXTRAS)'
	$(if $(EXTRAS),$(INSTALL) --no-deps openvino)
	$(BIN)/python -m compileall -q modelbuild rules
	touch .venv/installed $@
