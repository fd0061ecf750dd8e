# The version in .python-version where it is installed, else any python3. That one starts in /,
# because in this directory pyenv's python3 would insist on that version.
PREFERRED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PREFERRED_PYTHON) -c 'import sys; print(sys.executable)' 2>/dev/null || \
    (cd / && python3 -c 'import sys; print(sys.executable)'))
BIN := .venv/bin

.PHONY: demo test test-full test-classic lint gpu

demo: .venv/installed
	$(BIN)/mmcsseg demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# The same, with every method killed at every point.
test-full:
	MMCSSEG_FULL_TESTS=1 $(MAKE) test

# mmseg 1.2.2 needs a compiled mmcv, which micromamba takes from conda-forge.
test-classic: .venv-classic/installed
	OMP_NUM_THREADS=1 .venv-classic/bin/pytest --noconftest tests/test_classic.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The whole suite on CUDA, then the benchmarks. VOC=.../VOC2012 adds those that train from files.
gpu: .venv/installed-dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no GPU'"
	$(MAKE) test
	$(BIN)/python -m benchmarks --only cube pixel iteration struct-token adaptation \
	    $(if $(VOC),files --voc $(VOC))
	$(if $(VOC),$(BIN)/python -m benchmarks.paper $(VOC))

.venv/installed: requirements.txt setup.py pyproject.toml
	test -d .venv || "$(PYTHON)" -m venv .venv
	$(BIN)/pip install --quiet --editable ".[stack]"
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[stack,dev]"
	$(BIN)/pip install --quiet --editable ".[onnx]" || \
	    echo "onnxruntime could not be installed for this Python, so the ONNX tests will skip."
	touch $@

.venv-classic/installed: requirements.txt setup.py pyproject.toml
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-classic --channel conda-forge \
	    python=3.10 "mmcv=2.1.0=cpu*" "numpy<2" pip "setuptools<80"
	.venv-classic/bin/pip install --quiet mmsegmentation==1.2.2 mmengine==0.10.7 ftfy regex \
	    "opencv-python<4.11" "numpy<2" pytest
	.venv-classic/bin/pip install --quiet --editable .
	touch $@
