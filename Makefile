PYTHON ?= python3
# Any PyTorch from 2.11 on will do. Where your index has a CPU build, it is by far the smaller download.
TORCH ?= torch==2.13.0
OLDEST_TRITON := triton==3.6.0
LIBRARIES := liger-kernel==0.8.7 fla-core==0.6.2 flag-gems==5.0.2 einops pyyaml sqlalchemy
BIN := .venv/bin
# The tests run side by side, so threads of their own only get in the way.
test test-quick: export OPENBLAS_NUM_THREADS = 1

.PHONY: demo test test-quick lint bench bench-libraries compatibility install-test clean

demo: .venv/ready
	$(BIN)/python benchmarks/demo.py

# Many tests start a process, and each would compile Bevel again where PYTHONDONTWRITEBYTECODE is set.
test: lint .triton-oldest/ready
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n auto
	PYTHONPATH=$(CURDIR)/.triton-oldest $(BIN)/pytest -n auto tests/triton_kernels tests/test_cpu_lowering.py \
		tests/tracing/test_explain.py -k "not ascend- and not cuda-sim"

QUICK := tests/analysis tests/test_ir_text.py tests/test_mask_passes.py tests/test_drop_wraps.py tests/test_cpu_lowering.py \
	tests/tracing/test_verify.py tests/triton_kernels tests/tile_kernels
test-quick: .venv/ready
	$(BIN)/pytest -n auto --kernels 20 $(QUICK) -k "not ascend and not cuda and not reference and not inductor"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready
	$(BIN)/python benchmarks/run.py

bench-libraries: .triton-oldest/ready .libraries/ready
	GEMS_VENDOR=nvidia PYTHONPATH=.libraries:.triton-oldest $(BIN)/bevel run benchmarks/libraries.py

# With CHECKOUTS, such as "--triton-ascend DIR --pypto DIR", it runs those projects for Ascend instead.
compatibility: .triton-oldest/ready .libraries/ready
	$(BIN)/python $(if $(CHECKOUTS),compatibility/ascend.py $(CHECKOUTS),compatibility/run.py)

install-test:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" packaging/try_install.sh

clean:
	rm -rf .venv .triton-oldest .libraries

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[triton,cuda,ascend,dev]"
	touch $@

.triton-oldest/ready: .venv/ready
	$(BIN)/pip install --quiet --no-deps --upgrade --target .triton-oldest "$(OLDEST_TRITON)"
	touch $@

.libraries/ready: .venv/ready
	$(BIN)/pip install --quiet --no-deps --upgrade --target .libraries $(LIBRARIES)
	touch $@
