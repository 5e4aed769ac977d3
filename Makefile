PYTHON ?= python3
PROFILE ?= standard
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: evidence install test test-services test-lowest lint lab lock

# The extras are for the notebooks `findings` and `cluster`. `make test-services` installs their servers' programs.
evidence: install .venv/with-findings .venv/with-cluster .venv/with-services
	$(BIN)/lab run --profile $(PROFILE)

# Compiled now, so that no benchmark times the compiler where Python may not write bytecode.
install: .venv/installed
	@$(BIN)/python -m compileall -q lab

test: install
	$(PYTEST) tests
	$(PYTEST) --nbval --nbval-current-env notebooks

# The pipeline's own tests again, and those of tests/services, on private PostgreSQL, S3, Azure, RabbitMQ and Dask.
test-services: install .venv/with-cluster .venv/with-services
	tests/services/install
	LAB_SERVICES="s3 az" $(PYTEST) -m "not embedded" tests/services tests/pipeline tests/evidence/test_console_in_a_browser.py \
		"tests/test_docs.py::test_the_examples_run[servers.md]"

# The tests again, in an environment of its own with the lowest version that pyproject.toml allows of each dependency.
test-lowest: install
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --quiet --resolution lowest-direct --extra peers --extra telemetry \
		--extra cluster --output-file .venv/lowest.txt
	$(BIN)/uv venv --quiet --clear .venv/lowest
	$(BIN)/uv pip install --quiet --python .venv/lowest --requirement .venv/lowest.txt --editable ".[dev,services]"
	.venv/lowest/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile tests

# mypy reads the cluster libraries' own types.
lint: install .venv/with-cluster
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

lab: install
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks

# Keeps the versions already locked. To move one: make lock UPGRADE="--upgrade-package polars"
lock: install
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --quiet --universal --all-extras --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.lock $(UPGRADE)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python -m pip install --constraint requirements.lock --editable ".[peers,telemetry,dev]"
	@touch $@

# Any further extra, as in .venv/with-cluster
.venv/with-%: .venv/installed
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable ".[$*]"
	@touch $@
