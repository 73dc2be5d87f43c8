PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
DEVICE ?= cuda
BIN := .venv/bin
NATIVE := $(wildcard src/inproc_llm/engine/ops/cpu/native/*)
# Tiny models gain nothing from a second thread, so the tests run in two processes of one thread each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all

.PHONY: demo test test-slow test-gpu lint format sanitize bench dist

demo: .venv/.built
	$(BIN)/python examples/chat.py $(MODEL)

test: .venv/.built
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/.built
	$(PYTEST) -m slow $(ARGS)

# With the Python that has your CUDA build of torch. It installs and builds nothing.
test-gpu:
	PYTHONPATH=src $(PYTHON) -m pytest -m any_device --device $(DEVICE) $(ARGS) \
		$$(grep -rl --include="test_*.py" mark.any_device tests)

lint: .venv/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.built
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Needs GCC. Python itself is not instrumented, so the runtime is preloaded and leaks are not counted.
sanitize: .venv/.built
	CFLAGS="$(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
		$(BIN)/python setup.py -q build --build-base build/sanitize --build-lib build/sanitize/lib
	test -f build/sanitize/lib/inproc_llm/engine/ops/cpu/_native.abi3.so
	PYTHONPATH=build/sanitize/lib ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		$(BIN)/pytest -s tests/engine/ops/cpu

bench: .venv/.built
	$(BIN)/python -m benchmarks $(ARGS)

dist: .venv/.built
	$(BIN)/python -m build

.venv/.installed: requirements-dev.txt requirements-oracles.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps -r requirements-oracles.txt
	touch $@

.venv/.built: .venv/.installed pyproject.toml setup.py $(NATIVE)
	$(BIN)/pip install -q --no-build-isolation -e ".[grpc]"
	touch $@
