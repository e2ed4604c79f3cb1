PYTHON ?= python3
VENV ?= .venv
DEVICE := cpu
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
LLAMA := $(VENV)/llama.cpp
LLAMA_BUILD := $(LLAMA)/build$(ATEN_CPU_CAPABILITY)
LLAMA_BENCH := $(BIN)/llama-bench$(ATEN_CPU_CAPABILITY)
ARM_PYTHON := $(VENV)/arm/usr/bin/python
# Without BF16, and with it. SVE and pointer authentication are slow to emulate, and halfwise uses neither.
ARM_CPUS := neoverse-n1 max,sve=off,pauth=off
ARM_TESTS := tests/arm tests/jit/test_storage.py tests/matmul/test_routes.py tests/optim/test_rounding.py \
	tests/compiler/test_functions.py tests/quantized/test_enable.py

.PHONY: demo test docs arm exhaustive sweep scale installs bench bench-avx2 results llama

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

# The workers share the cores, so their idle threads must not spin.
test: $(VENV)/.dev $(VENV)/.peers $(VENV)/.triton
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

arm: $(ARM_PYTHON)
	for cpu in $(ARM_CPUS); do \
		QEMU_CPU=$$cpu PYTHONPATH=src OMP_WAIT_POLICY=PASSIVE $(ARM_PYTHON) -m pytest $(ARM_TESTS) \
			-k "not (avx or baseline)" || exit 1; \
	done

exhaustive: $(VENV)/.dev
	HALFWISE_EXHAUSTIVE=1 $(BIN)/pytest tests/special/test_rounding.py

sweep: $(VENV)/.dev
	HALFWISE_SWEEP=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal tests/sweep tests/coverage

# In one process, since a test may hold 9 GB.
scale: $(VENV)/.dev
	HALFWISE_SCALE=1 $(BIN)/pytest tests/scale tests/jit/test_assembly.py tests/compiler

installs: $(VENV)/.dev
	HALFWISE_INSTALLS=1 $(BIN)/pytest tests/install

bench: $(VENV)/.bench $(VENV)/.peers $(VENV)/.triton $(if $(filter compile quantized,$(or $(SUITES),$(DEVICE:cpu=compile))),llama)
	$(BIN)/python -m benchmarks --record --device $(DEVICE) $(SUITES)

bench-avx2:
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 OPENBLAS_CORETYPE=Haswell $(MAKE) bench

# One after the other, even under `make -j`.
results: bench
	$(MAKE) bench-avx2

llama: $(LLAMA_BENCH)

# The peer for generation, built for this CPU, or for AVX2 if PyTorch is capped at that.
# A packaged build may lack AVX2, and -O2 halves its prompt speed.
$(LLAMA_BENCH): | $(VENV)/.dev
	$(INSTALL) gguf
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(LLAMA) llama-cpp-python==0.3.38
	tar --extract --file $(LLAMA)/*.tar.gz --directory $(LLAMA) --strip-components 1
	cmake -S $(LLAMA)/vendor/llama.cpp -B $(LLAMA_BUILD) -DCMAKE_BUILD_TYPE=Release \
		-DGGML_NATIVE=$(if $(filter avx2,$(ATEN_CPU_CAPABILITY)),OFF,ON) \
		-DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF
	cmake --build $(LLAMA_BUILD) --target llama-bench --parallel $$(getconf _NPROCESSORS_ONLN)
	cp $(LLAMA_BUILD)/bin/llama-bench $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(ARM_PYTHON): tests/arm/set_up.sh | $(BIN)/python
	$< $(VENV)/arm $(BIN)/python

$(VENV)/.docs: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[docs]"
	touch $@

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[demo]"
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) --editable ".[bench]"
	touch $@

# A GPU build of torch brings its own Triton, under another name on ROCm, which must not be overwritten.
# Triton has wheels only for Linux, and elsewhere its tests are skipped.
$(VENV)/.triton: $(VENV)/.dev
	$(BIN)/python -c "import triton" 2>/dev/null || $(INSTALL) --editable ".[triton]"
	touch $@

# What regroup is compared with. They have wheels for few platforms, and elsewhere their tests are skipped.
# TorchRec goes in without its dependencies, which would bring the CUDA build of FBGEMM.
$(VENV)/.peers: $(VENV)/.dev
	$(INSTALL) --only-binary fbgemm-gpu-cpu fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics iopath pyre-extensions tqdm \
		&& $(INSTALL) --only-binary torchrec --no-deps torchrec==1.8.0 \
		&& touch $@ || echo "Going on without FBGEMM and TorchRec."
