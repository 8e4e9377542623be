# Everything happens in .venv, which the first target to need it creates.
# docs/contributing.md lists the targets, and what each needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PY := $(BIN)/python
# cython-lint and auditwheel look for their helpers there.
export PATH := $(BIN):$(PATH)
PYTEST := $(PY) -m pytest -q
SIDE_BY_SIDE := OMP_WAIT_POLICY=passive $(PYTEST) -n 5 --dist worksteal  # a few long tests
TARGET = $$($(PY) -c 'import fastnn; print(fastnn.cpu_target())')
AVX2_PEERS := PyTorch OpenVINO NumPy FAISS torchvision Albumentations

.NOTPARALLEL:  # the builds share build/, and each is parallel itself
.PHONY: demo test lint build wheel reference bench clean
.PHONY: check-all check-peers check-slow check-sanitizers check-emulators check-wheel

demo: build $(VENV)/.has-demo
	$(PY) examples/digits.py

test: build $(VENV)/.has-test
	$(PYTEST)

lint: $(VENV)/.has-fastnn $(VENV)/.has-test $(VENV)/.has-lint
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(BIN)/cython-lint $$(find fastnn -name '*.pyx' -o -name '*.pxd')
	$(PY) -m mypy

# FASTNN_TARGETS=avx2 builds only that instruction set.
build: $(VENV)/.has-fastnn
	$(PY) setup.py -q build_ext --inplace

wheel: $(VENV)/.has-build $(VENV)/.has-wheel
	rm -rf dist *.egg-info
	$(PY) -m build --no-isolation --outdir dist/unrepaired
	$(PY) -m auditwheel repair --strip --wheel-dir dist dist/unrepaired/*.whl
	mv dist/unrepaired/*.tar.gz dist
	rm -r dist/unrepaired

reference: build $(VENV)/.has-test
	$(PY) tests/api_reference.py

bench: build $(VENV)/.has-test $(VENV)/.has-peers
	$(PY) -m bench --write
	$(PY) -m bench.sweep --write
	$(PY) -m bench.scaling --write
	if [ $(TARGET) = avx512 ]; then export FASTNN_CPU=avx2; $(PY) -m bench.sweep --write && \
	    $(PY) -m bench --write --musts --rounds 2 --libraries $(AVX2_PEERS); fi

clean:
	rm -rf build dist fastnn/_targets fastnn/*.so *.egg-info

check-all: lint test check-peers check-slow check-sanitizers check-emulators check-wheel

check-peers: build $(VENV)/.has-test $(VENV)/.has-peers
	$(PYTEST) tests/peers

check-slow: build $(VENV)/.has-test
	$(PYTEST) tests/slow

check-sanitizers: build $(VENV)/.has-test
	$(PYTEST) tests/builds/test_sanitizers.py

check-emulators: build wheel $(VENV)/.has-test
	$(SIDE_BY_SIDE) tests/builds/test_emulators.py

check-wheel: build wheel $(VENV)/.has-test
	$(SIDE_BY_SIDE) tests/builds/test_wheel.py

.PRECIOUS: $(VENV)/.has-%

$(VENV)/.has-pip:
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -q 'pip>=25.1'
	touch $@

# With no targets: pip throws its object files away, and `build` would compile them again.
$(VENV)/.has-fastnn: $(VENV)/.has-build
	FASTNN_TARGETS= $(PY) -m pip install -q --no-build-isolation -e .
	touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.has-pip
	$(PY) -m pip install -q --group $*
	touch $@
