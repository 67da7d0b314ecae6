PYTHON ?= python3
VENV ?= .venv
COMMIT ?= $(shell git rev-parse --short HEAD 2>/dev/null || echo 0)
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-all test-fast lint docs docs/commands.md chaos differential benchmarks compat

demo: $(VENV)/has-charts
	@sh examples/demo.sh

# Twice as many workers as two cores, since many tests wait on other processes.
test: $(VENV)/has-test
	"$(VENV)/bin/pytest" --outlast-jobs 4 --outlast-timeout 5m --third=$(COMMIT)

test-all: $(VENV)/has-test
	"$(VENV)/bin/pytest" --outlast-jobs 4 --outlast-timeout 5m

test-fast: $(VENV)/has-test
	"$(VENV)/bin/pytest" --quiet --outlast-jobs 2 -m "not processes"

lint: $(VENV)/has-test $(VENV)/has-lint
	"$(VENV)/bin/ruff" check .
	"$(VENV)/bin/ruff" format --check .
	"$(VENV)/bin/mypy"
	"$(VENV)/bin/lint-imports"

chaos: $(VENV)/has-test
	CHAOS_FAULTS=10000 "$(VENV)/bin/pytest" --outlast-jobs 4 -k chaos

differential: $(VENV)/has-test
	DIFFERENTIAL_SUITES=2000 "$(VENV)/bin/pytest" --outlast tests/pytest_plugin/test_differential*.py

docs: $(VENV)/has-docs
	"$(VENV)/bin/mkdocs" build --strict

docs/commands.md: $(VENV)/has-test
	"$(VENV)/bin/python" tests/docs/commands.py > $@

docs/images/speed.svg: docs/benchmarks.md benchmarks/chart.py
	"$(PYTHON)" benchmarks/chart.py > $@

benchmarks: $(VENV)/has-test $(VENV)/has-benchmarks
	"$(VENV)/bin/python" -m benchmarks $(ONLY)

compat: $(VENV)/has-compat $(VENV)/has-test
	"$(VENV)/bin/python" -m compat $(ONLY)
	$(if $(ONLY),,COMPAT_ALL=1 "$(VENV)/bin/python" -m compat.plugins --outlast)

$(VENV)/pyvenv.cfg:
	@"$(PYTHON)" -c 'import sys; sys.version_info < (3, 11) and sys.exit("outlast needs Python 3.11 or newer: set PYTHON")'
	"$(PYTHON)" -m venv "$(VENV)"

# Installs the package with one of its extras.
$(VENV)/has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	"$(VENV)/bin/python" -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch "$@"
