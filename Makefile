PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/ready

.PHONY: test demo bench soak lint wheel-check minio clean

test: $(READY) minio  ## Run the tests; pass pytest's arguments in ARGS
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

demo: $(READY)  ## Train, kill with SIGKILL, restart, compare with an unbroken run, and export
	$(BIN)/python examples/demo.py

bench: $(READY) minio  ## Compare with the peers; ARGS may name sections
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(READY) minio  ## Run the reliability trials at full length, and print their figures
	CKPTMGR_SOAK=1 $(BIN)/python -m pytest tests/trials --timeout=3600 -q -s
	CKPTMGR_SOAK=1 $(BIN)/python -m pytest tests/deploy -k over_2_gib --timeout=3600 -q -s

lint: $(READY)  ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: $(READY)  ## Save and resume with the built wheel, outside the checkout
	scripts/check_wheel.sh $(BIN)/python "$(TORCH)"

minio: $(READY)
	scripts/get_s3_server.sh $(BIN)/python

# torch goes first and alone, or a dependency on it would pull in the newest CUDA build.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

clean:
	rm -rf .venv .minio build dist .*_cache .hypothesis
