PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/python -m pip install --quiet
RESULTS ?= results
NEWEST ?= .venv-newest
VLLM ?= .venv-vllm
OF_FRAMEWORKS = jax.py library_types.py ties.py torch.py torch_types.py

# The tests of the core, which run on both engines.
CORE = tests/engine tests/safety tests/test_compatibility.py $(wildcard tests/test_kept_*.py) \
	$(addprefix tests/storage/test_,bucket.py conformance.py contract.py full_disk.py transfer.py)
OF_LIBRARIES = tests/engine/test_jax.py tests/engine/test_torch.py tests/cache/test_jax.py \
	tests/checkpoints/test_restore.py tests/distributed/test_runs.py \
	$(addprefix tests/integrations/test_,accelerate.py lightning.py sharded.py transformers.py versions.py)
PYTEST = -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal
CARGO = PYO3_PYTHON=$(abspath $(VENV))/bin/python cargo
CRATE = $(wildcard native/Cargo.* native/src/*.rs native/src/*/*.rs)
FUZZ_SECONDS ?= 60
WHEEL ?= $(lastword $(wildcard dist/casstore-*-abi3-*.whl))

.PHONY: demo test test-native test-python test-rust test-newest test-versions test-vllm lint docs bench gpu wheel fuzz

demo: $(VENV)/.demo $(VENV)/.engine ## MODEL=path stores that file instead of fetching one
	$(VENV)/bin/python -m bench.demo $(MODEL)

test: test-rust test-native test-python

test-native: $(VENV)/.test $(VENV)/.engine
	$(VENV)/bin/python -m compileall -q casstore bench tests # for the many subprocesses
	CASSTORE_ENGINE=native $(VENV)/bin/python $(PYTEST) $(ARGS)

test-python: $(VENV)/.test $(VENV)/.engine
	CASSTORE_ENGINE=python $(VENV)/bin/python $(PYTEST) -m 'not native' $(or $(ARGS),$(CORE))

test-rust:
	cd native && cargo test --locked

# conda-forge's newest Python is built differently. It gets casstore's core dependencies alone.
test-newest: $(NEWEST)/.test
	$(NEWEST)/bin/python -m compileall -q casstore bench tests
	CASSTORE_ENGINE=native $(NEWEST)/bin/python $(PYTEST) \
		-m 'not extras' $(addprefix --ignore=tests/engine/test_,$(OF_FRAMEWORKS)) tests/engine $(ARGS)

# The integrations, on the oldest and the latest supported versions of their libraries. It installs
# torch twice more, so CI does not run it. The latest JAX needs a recent Python.
test-versions: .venv-oldest/.versions .venv-latest/.versions
	.venv-oldest/bin/python -m pytest -m 'not newest' $(or $(ARGS),$(OF_LIBRARIES))
	.venv-latest/bin/python -m pytest $(or $(ARGS),$(OF_LIBRARIES))

# vLLM takes 9 GB and pins its own torch, so it has an environment of its own, and CI leaves it out.
test-vllm: $(VLLM)/.test
	$(VLLM)/bin/python -m pytest tests/serving/with_vllm.py $(ARGS)

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache
	cd native && cargo fmt --check && $(CARGO) clippy --locked --all-targets --features python -- -D warnings
	cd native/fuzz && cargo fmt --check && cargo clippy --locked -- -D warnings

docs: $(VENV)/.lint
	$(VENV)/bin/mkdocs build --strict

bench: $(VENV)/.test $(VENV)/.engine
	$(VENV)/bin/python -m bench $(ARGS)

# Fails without cargo, where a plain install goes on without the native engine.
wheel: $(VENV)/.base
	rm -rf build dist
	$(VENV)/bin/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	$(VENV)/bin/python -m zipfile --list dist/*.whl | grep _native.abi3.so

# Needs `cargo install cargo-fuzz`. Each target runs for $(FUZZ_SECONDS) seconds.
fuzz: $(VENV)/.engine
	$(VENV)/bin/python native/fuzz/seeds.py
	cd native && for target in $$(cargo fuzz list); do \
		cargo fuzz run --sanitizer none --debug-assertions $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -timeout=2 -rss_limit_mb=512 || exit; \
	done

# Installs nothing, so it needs no network: $(PYTHON) must have what docs/gpu.md lists.
# A checkout with no native engine borrows the one in $(WHEEL), so it needs no Rust either.
# Each step has a process and a limit of its own. Ctrl-C lets it clean up and write its results.
gpu: WITHIN = timeout --signal=INT --kill-after=8
gpu: BORROWED = casstore/_engine/_native.abi3.so
gpu: EXTRACT = import sys, zipfile; zipfile.ZipFile(sys.argv[1]).extract(sys.argv[2])
gpu:
	@mkdir -p $(RESULTS); status=0; \
	export PYTHONUNBUFFERED=1 CUFILE_LOGFILE_PATH=$(RESULTS)/cufile.log; \
	if [ -n "$(WHEEL)" ] && ! $(PYTHON) -c 'import casstore._engine._native' 2>/dev/null; then \
		trap 'rm -f $(BORROWED)' EXIT; trap 'exit 130' INT TERM; \
		$(PYTHON) -c '$(EXTRACT)' "$(WHEEL)" $(BORROWED) || exit; \
	fi; \
	$(PYTHON) -c 'import casstore; print("engine:", casstore.ENGINE)' || exit; \
	$(WITHIN) 90 $(PYTHON) -m bench gpu --quick --json $(RESULTS)/gpu-small.json $(ARGS) || status=1; \
	CASSTORE_TEST_REQUIRE_GPU=1 $(WITHIN) 150 $(PYTHON) -m pytest -q --tb=short -m gpu \
		--junitxml=$(RESULTS)/gpu-tests.xml tests/gpu || status=1; \
	$(WITHIN) 300 $(PYTHON) -m bench gpu --json $(RESULTS)/gpu.json $(ARGS) || status=1; \
	exit $$status

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	touch $@

# Installing builds the native engine, so it is repeated whenever the crate changes. The last build
# is removed first, or it would stay in use if this one fails.
$(VENV)/.engine: PRINT_SUFFIX = import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))
$(VENV)/.engine: $(VENV)/.base $(CRATE)
	rm -f casstore/_engine/_native$$($(VENV)/bin/python -c '$(PRINT_SUFFIX)')
	$(PIP) --editable .
	touch $@

$(VENV)/.demo: $(VENV)/.base
	$(PIP) --group demo
	if command -v nvidia-smi >/dev/null; then \
		cuda=$$(nvidia-smi | sed -n 's/.*CUDA Version: \(1[23]\).*/\1/p'); \
		[ -z "$$cuda" ] || $(PIP) --editable ".[cu$$cuda]"; \
	fi
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(PIP) --group test --editable '.[s3,server]'
	$(PIP) --no-deps --group kvikio
	touch $@

$(VENV)/.lint: $(VENV)/.test
	$(PIP) --group lint
	touch $@

$(NEWEST)/.test: pyproject.toml $(CRATE)
	micromamba create --yes --quiet --prefix $(abspath $(NEWEST)) --channel conda-forge python pip
	$(NEWEST)/bin/python -m pip install --quiet --group runner --editable .
	touch $@

.venv-oldest/.versions: RELEASE = 3.11
.venv-latest/.versions: RELEASE = 3.13
.venv-%/.versions: pyproject.toml $(CRATE)
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge python=$(RELEASE) pip
	$(@D)/bin/python -m pip install --quiet --no-compile --group $* --editable '.[s3]'
	touch $@

$(VLLM)/.test: pyproject.toml $(CRATE)
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python -m pip install --quiet 'pip>=25.1'
	$(VLLM)/bin/python -m pip install --quiet --group vllm --editable '.[s3]'
	touch $@
