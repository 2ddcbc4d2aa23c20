# Each target sets up what it needs, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
RUN ?= .benchmarks/latest.json
BIN := $(CURDIR)/.venv/bin
# CUDA takes minutes to compile, so it is left out where there is no card. GLU_EXT_BUILD= puts it in.
export GLU_EXT_BUILD ?= $(if $(shell nvidia-smi -L 2>/dev/null),,cpu)

.PHONY: demo test test-all lint bench chart sanitize gpu-check build

demo: build
	$(BIN)/python examples/demo.py
	$(BIN)/python -m glu_ext --model HuggingFaceTB/SmolLM2-135M-Instruct

# Two processes of one thread each. The tests of threading set their own, which must not spin.
test: build
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 -m "not slow and not large"

# The quick tests, and then those that compile, start processes, download models or run long.
test-all: test
	$(BIN)/python -m pytest -q -m "slow and not large"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' | \
		xargs $(BIN)/clang-format --dry-run --Werror

bench: build
	mkdir -p $(dir $(RUN))
	$(BIN)/python -m pytest bench -q --benchmark-json=$(RUN)

chart: .venv/ready
	$(BIN)/python -m bench.chart $(RUN) -o docs/chart.png

# The kernels' tour and the fuzzing, on a build of its own with AddressSanitizer and UBSan.
sanitize: .venv/ready
	GLU_EXT_BUILD=cpu GLU_EXT_CXXFLAGS="-Og -fsanitize=address,undefined -fno-sanitize-recover=all" \
		$(BIN)/python setup.py -q build --build-base build/sanitize --build-lib build/sanitize/lib
	cd build/sanitize/lib && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest -q --capture=sys -m sanitize $(CURDIR)/tests/test_sanitize.py $(CURDIR)/tests/test_fuzz.py \
		$(CURDIR)/tests/test_engine.py

# Uses the PyTorch that $(PYTHON) has, and no network.
gpu-check:
	PYTHON=$(PYTHON) .ci/gpu-check $(or $(OUT),build/gpu-check)

build: .venv/ready
	rm -f glu_ext/*.so
	$(BIN)/python setup.py -q build_ext --inplace

# The tests need neither torchvision, which timm asks for, nor CUTLASS's Python side.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)" "setuptools>=77" pybind11 ninja numpy
	GLU_EXT_BUILD=none $(BIN)/pip install -q --no-build-isolation -e ".[test,lint]"
	$(BIN)/pip install -q --no-deps timm nvidia-cutlass==4.2.0.0
	touch $@
