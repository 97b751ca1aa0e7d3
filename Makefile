PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
VENVS ?= .venvs
BIN := $(VENV)/bin
READY := $(VENV)/ready
INSTALL := $(BIN)/python -m pip install --quiet

.PRECIOUS: $(VENV)/has-%
.PHONY: quick test test-device test-torch test-oldest test-newest demo bench gpu-check soak lint wheel-check minio clean

test: $(READY) minio  ## Run the tests; pass pytest's arguments in ARGS
	@$(BIN)/python -m compileall -q ckptmgr tests  # once, and not in each process that a test starts
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)
	$(if $(ARGS),,$(MAKE) test-device)

quick: $(READY)  ## Run the tests that need no other process, server or heavy library
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal -q \
		-m "not (processes or server or libraries or slow)" $(ARGS)

# The device changes torch for good, so these need processes of their own. `soak` runs more on it.
DEVICE_TESTS := tests/test_on_a_device.py \
	$(patsubst %,tests/objects/test_%.py,modules optimizers averages containers objects own_loads) \
	tests/ranks/test_differing.py::test_a_run_goes_on_bit_for_bit_on_a_device

test-device: $(READY)  ## Run the state tests on a second type of device, which needs no GPU
	$(BIN)/python -m pytest --device=second --numprocesses=auto --maxprocesses=2 $(DEVICE_TESTS) $(ARGS)

test-torch: test-oldest test-newest  ## Run the tests on the oldest and the newest torch

# Later releases of torchao do not import on torch 2.8.
test-oldest:
	$(MAKE) test VENV=$(VENVS)/oldest TORCH="torch==2.8.*" PINS="torchao==0.16.0"

test-newest:
	$(MAKE) test VENV=$(VENVS)/newest TORCH=torch

demo: $(VENV)/has-demo  ## Train, kill with SIGKILL, restart, compare with an unbroken run, and export
	$(BIN)/python examples/demo.py

bench: $(READY) $(VENV)/has-bench minio  ## Compare with the peers; ARGS may name sections
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: $(READY)  ## On a GPU, run the CUDA tests and a short benchmark
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('gpu-check needs a CUDA GPU, and torch sees none.')"
	$(BIN)/python -m pytest tests/test_cuda.py -q
	$(BIN)/python -m benchmarks.gpu $(ARGS)

soak: $(READY) $(VENV)/has-soak minio  ## Run every test, with the trials at full length and on more stores
	scripts/get_azurite.sh
	CKPTMGR_SOAK=1 $(BIN)/python -m pytest --timeout=3600 -q -s
	$(BIN)/python -m pytest --device=second tests/objects tests/ranks tests/loading/test_growth.py -q

lint: $(READY)  ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: $(READY)  ## Run the README's loop from a wheel and from a git URL, outside the checkout
	scripts/check_wheel.sh $(BIN)/python "$(TORCH)"

minio: $(READY)
	scripts/get_s3_server.sh $(BIN)/python

# torch goes first and alone, or a dependency on it would pull in the newest CUDA build.
$(VENV)/has-torch: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade "$(TORCH)"
	$(BIN)/python -m pip list | grep "^torch "
	touch $@

# Each extra is installed by the first target that needs it. TORCH is named so that it stays.
# DeepSpeed is told to compile nothing.
$(VENV)/has-%: $(VENV)/has-torch
	DS_BUILD_OPS=0 $(INSTALL) "$(TORCH)" $(PINS) --editable ".[$*]"
	touch $@

# The tests use timm's averages alone, which need no torchvision.
$(READY): $(VENV)/has-dev
	$(INSTALL) --no-deps timm
	touch $@

clean:
	rm -rf .venv .venvs .minio .azurite build dist .*_cache .hypothesis
