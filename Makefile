# The first Python on the PATH that repmaf supports. `make PYTHON=...` names another.
SUPPORTED := import sys; sys.exit(sys.version_info[:2] != (3, 14))
PYTHON ?= $(shell for p in python3 python3.14 python; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
EXTRAS := coreml,cuda,litert,ncnn,openvino,tensorrt
CONVERTER := export/litert-converter.txt
# The extras' upper bound. Without it, `make test` after `make demo` would reinstall torch and CUDA.
TORCH := torch<2.15
# By file, so that workers don't each export the same models.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile
# pip compiles nothing for the tests, since they import a small part. Python must keep what it does.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-all test-gpu test-macos lint

demo: .venv/installed-base
	$(BIN)/repmaf demo

install: .venv/installed

test: .venv/installed-dev
	$(PYTEST)

test-all: .venv/installed-dev
	$(PYTEST) -m ''

# These two fail without the hardware. RUNTIMES=cuda uses $(PYTHON) as it is, and installs nothing.
RUNTIMES ?= cuda,trt,ort-cuda
OUT ?= build
ifeq ($(RUNTIMES),cuda)
GPU_PYTHON = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(PYTHON),python3)
else
GPU_PYTHON = .venv-gpu/bin/python
test-gpu: .venv-gpu/installed
endif

test-gpu:
	REPMAF_RUNTIMES=$(RUNTIMES) $(GPU_PYTHON) -m pytest -m '' tests/backends/test_contract.py tests/backends/pytorch
	$(GPU_PYTHON) -m repmaf bench --runtime cuda --compare --seconds 2 --json "$(OUT)/cuda.json"

test-macos: .venv/installed-dev
	REPMAF_RUNTIMES=coreml $(BIN)/pytest -m '' tests/backends/test_contract.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(or $(PYTHON),false) -c '$(SUPPORTED)' || { \
		echo "repmaf needs Python 3.14. Install it, or name it: make PYTHON=..." >&2; exit 2; }
	$(PYTHON) -m venv .venv

# ONNX needs no extra. A larger installation also touches the stamps of its subsets.
.venv/installed-base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e . '$(TORCH)'
	touch $@

.venv/installed: pyproject.toml $(CONVERTER) | $(BIN)/pip
	$(BIN)/pip install -e '.[$(EXTRAS)]'
	$(BIN)/pip install --no-deps -r $(CONVERTER)
	touch $@ .venv/installed-base

.venv/installed-dev: pyproject.toml $(CONVERTER) | $(BIN)/pip
	$(BIN)/pip install --no-compile -e '.[$(EXTRAS),dev]'
	$(BIN)/pip install --no-compile --no-deps -r $(CONVERTER)
	touch $@ .venv/installed .venv/installed-base

# Apart from .venv, since ONNX Runtime's two builds overwrite each other.
.venv-gpu/installed: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install -e '.[$(EXTRAS),dev]' tensorrt
	.venv-gpu/bin/pip install --no-deps -r $(CONVERTER)
	.venv-gpu/bin/pip uninstall -y onnxruntime onnxruntime-gpu
	.venv-gpu/bin/pip install onnxruntime-gpu
	touch $@
