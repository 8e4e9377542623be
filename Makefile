# Everything happens in .venv, which the first target to need it creates.
PYTHON ?= python3
VENV ?= .venv
PY := $(VENV)/bin/python

.PHONY: demo test lint check-all bench build clean

demo: build $(VENV)/.has-test
	$(PY) examples/digits.py

test: build $(VENV)/.has-test
	$(PY) -m pytest -q

lint: $(VENV)/.has-build $(VENV)/.has-test $(VENV)/.has-lint
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(VENV)/bin/cython-lint $$(find fastnn -name '*.pyx' -o -name '*.pxd')
	$(PY) -m mypy

check-all: lint test $(VENV)/.has-peers
	$(PY) -m pytest -q tests/peers

bench: build $(VENV)/.has-test $(VENV)/.has-peers
	$(PY) -m bench --write

# FASTNN_TARGETS=avx2 builds only that instruction set.
build: $(VENV)/.has-fastnn
	$(PY) setup.py -q build_ext --inplace

clean:
	rm -rf build dist fastnn/_targets fastnn/*.so *.egg-info

$(VENV)/.has-pip:
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -q 'pip>=25.1'
	touch $@

$(VENV)/.has-fastnn: $(VENV)/.has-build
	$(PY) -m pip install -q --no-build-isolation -e .
	touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.has-pip
	$(PY) -m pip install -q --group $*
	touch $@
