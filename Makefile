# Every target sets up what it needs: system packages, .venv, torch and the build.

PYTHON ?= python3
# The CPUs that a container's quota allows, which nproc does not know.
JOBS ?= $(shell $(PYTHON) -I python/oxcart/_cpus.py)
# AUTO, REQUIRED or OFF. It is read when build/dev is first configured.
export OXCART_KERNELS ?= AUTO
# For each of FUZZ_TARGETS, which are files of tests/fuzz without their .cc. None means all.
FUZZ_SECONDS ?= 3600
FUZZ_TARGETS ?=
SEEDS ?= 100000
# The interpreters to build wheels for. None means each supported one that is installed.
PYTHONS ?=
# The commit that `make compat` links to.
RELEASE := 8fc6d674b37de5b6665c301c7256c1ec98272e3c

VENV := .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check

BUILD_PACKAGES := ca-certificates ccache cmake g++ libfmt-dev libssl-dev libuv1-dev ninja-build \
                  python3-dev python3-venv
TEST_PACKAGES := libgmock-dev libgtest-dev
# One of these has promtool. They are only unpacked, since installing prometheus starts its server.
PROMTOOL_PACKAGES := prometheus promtool
FUZZ_PACKAGES := clang-19 libclang-rt-19-dev llvm-19

CXX_FOLDERS := base batching bench examples libtorch python/bindings rpc src tests tree
CXX_FILES = $(shell find $(CXX_FOLDERS) -name '*.cc' -o -name '*.h' -o -name '*.cu')

# The development build has the libtorch adapter too, for the torch in .venv.
TORCH = $(shell $(BIN)/python -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')

.PHONY: build wheels demo bench rivals counters test test-cpp test-sanitizers test-python install-matrix gpu-check \
        gpu-kit cpp-example simulate chaos elastic relay launchers crowd soak limits kills \
        fuzz lint lint-python lint-cpp format clean build-packages configure-tests \
        build-sanitizers system-packages set-up compat
.NOTPARALLEL:

build: build/dev/build.ninja
	cmake --build build/dev -j $(JOBS)

wheels: $(VENV)/.group-wheels
	$(BIN)/python build_backend/wheels.py $(PYTHONS)

demo: build
	$(BIN)/oxcart demo

bench: build $(VENV)/.group-bench
	cmake --build build/dev -j $(JOBS) --target benchmarks
	$(BIN)/python -m bench
	$(BIN)/python -m bench.ragged
	$(BIN)/python -m bench.state
	$(BIN)/python -m bench.replay
	$(BIN)/python -m bench.learning
	$(BIN)/python -m bench.rollouts
	$(BIN)/python -m bench.curves --plot build/curves.png
	$(BIN)/python -m bench.policy
	$(BIN)/python -m bench.overload
	$(BIN)/python -m bench.spinning
	$(BIN)/python -m bench.spawning
	$(BIN)/python -m bench.scale
	$(BIN)/python -m bench.field

rivals: $(VENV)/.group-bench
	$(BIN)/python -m bench.field.install

counters: build
	@scripts/apt-install valgrind
	$(BIN)/python -m bench.counters

clean:
	rm -rf build dist python/oxcart/_core.*.so python/oxcart/_prefix

# Tests

test:
	@for phase in build test-cpp test-sanitizers test-python cpp-example; do \
	  scripts/timed $$phase || exit; \
	done

test-cpp: configure-tests
	cmake --build build/dev -j $(JOBS) --target cpp_tests
	ctest --test-dir build/dev --output-on-failure -j $(JOBS)

# $(call build_core_under,FOLDER,SANITIZERS)
define build_core_under
cmake -S . -B $1 -G Ninja -DOXCART_KERNELS=OFF -DOXCART_TESTS=ON -DOXCART_SANITIZE=$2
cmake --build $1 -j $(JOBS) --target cpp_tests
endef

build-sanitizers: ADDRESS := address,undefined
build-sanitizers: system-packages
	$(call build_core_under,build/asan,$(ADDRESS))
	$(call build_core_under,build/tsan,thread)

test-sanitizers: build-sanitizers
	ctest --test-dir build/asan --output-on-failure -j $(JOBS)
	ctest --test-dir build/tsan --output-on-failure -j $(JOBS)

test-python: build $(VENV)/.group-test $(BIN)/promtool
	cmake --build build/dev -j $(JOBS) --target benchmarks test_peers
	$(BIN)/python -m pytest -n $(JOBS) --maxprocesses 4 --dist loadfile --durations 20

cpp-example: build
	scripts/cpp-example $(BIN)/python

simulate: configure-tests
	cmake --build build/dev -j $(JOBS) --target simulator
	build/dev/tests/simulator $(SEEDS)
	$(BIN)/python tests/simulator/plant-bugs build/dev

fuzz: $(VENV)/.package
	@scripts/apt-install $(FUZZ_PACKAGES)
	CXX=clang++-19 cmake -S . -B build/fuzz -G Ninja -DOXCART_FUZZ=ON -DOXCART_KERNELS=OFF \
	  -DOXCART_LIBTORCH=ON -DTorch_ROOT="$(TORCH)"
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/fuzz $(FUZZ_SECONDS) $(FUZZ_TARGETS)

# Trials, which are too long for CI. TRIAL_OPTIONS=--help lists the options of each.
crowd soak limits kills: build
	$(BIN)/python tests/trials/$@.py $(TRIAL_OPTIONS)

# A user namespace lets anyone make network namespaces.
chaos elastic relay: build
	@scripts/apt-install iproute2 nftables
	PATH="$$PATH:/usr/sbin" unshare --map-root-user $(BIN)/python tests/trials/$@.py $(TRIAL_OPTIONS)

# Slurm needs a real root. The trial's daemons end with its namespaces.
launchers: build $(VENV)/.group-ray
	@scripts/apt-install iproute2 nftables munge slurmctld slurmd slurm-client
	$(if $(filter 0,$(shell id -u)),,sudo) unshare --fork --kill-child --pid --mount-proc --uts \
	  $(CURDIR)/$(BIN)/python tests/trials/$@.py $(TRIAL_OPTIONS)

build/release/CMakeLists.txt:
	mkdir -p $(@D)
	git archive $(RELEASE) | tar -x -C $(@D)

compat: build $(VENV)/.group-test build/release/CMakeLists.txt
	cmake -S build/release -B build/release/build/dev -G Ninja -DOXCART_KERNELS=OFF \
	  -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
	cmake --build build/release/build/dev -j $(JOBS)
	$(BIN)/python -m pytest -m compat -n $(JOBS) tests

install-matrix: build $(VENV)/.group-test $(VENV)/.group-matrix $(BIN)/promtool
	scripts/apt-install git
	cmake --build build/dev -j $(JOBS) --target benchmarks test_peers
	$(BIN)/python -m pytest -m matrix -v --durations=0 tests/install

gpu-check:
	scripts/gpu-check $(if $(wildcard $(VENV)/.package),$(BIN)/python,$(PYTHON))

gpu-kit: build-packages $(VENV)/.package
	scripts/gpu-kit $(BIN)/python

# Linters

lint: lint-python lint-cpp

lint-python: $(VENV)/.group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lint-cpp: configure-tests $(VENV)/.group-lint
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	@echo clang-tidy; scripts/tidy $(BIN)/clang-tidy $(JOBS) $(filter %.cc,$(CXX_FILES))

format: $(VENV)/.group-lint
	@echo clang-format; $(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# Set-up

build-packages:
	@scripts/apt-install $(BUILD_PACKAGES)

system-packages:
	@scripts/apt-install $(BUILD_PACKAGES) $(TEST_PACKAGES)

$(BIN)/pip: | build-packages
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit(sys.argv[1])' \
	  'oxcart: Python 3.11 or later is needed; name one, as in: make PYTHON=python3.11'
	$(PYTHON) -m venv $(VENV)

# The package is imported from the checkout, where `make build` puts the extension.
$(VENV)/.package: pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) --quiet 'pip>=25.1'
	$(PIP_INSTALL) --quiet --group build
	OXCART_SKIP_EXTENSION=1 $(PIP_INSTALL) --no-build-isolation --editable '.[all]'
	@touch $@

$(BIN)/promtool: | $(BIN)/pip
	@scripts/apt-unpack usr/bin/promtool $(BIN) $(PROMTOOL_PACKAGES)

# Wheels need no torch, so their tools do without the package.
$(VENV)/.group-wheels: pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) --quiet 'pip>=25.1'
	$(PIP_INSTALL) --quiet --group build --group wheels
	@touch $@

$(VENV)/.group-%: $(VENV)/.package
	$(PIP_INSTALL) --quiet --group $*
	@touch $@

build/dev/build.ninja: | $(VENV)/.package
	cmake -S . -B build/dev -G Ninja -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" \
	  -DOXCART_KERNELS=$(OXCART_KERNELS) -DOXCART_LIBTORCH=ON -DTorch_ROOT="$(TORCH)"

configure-tests: system-packages build/dev/build.ninja
	@grep -q '^OXCART_TESTS:BOOL=ON' build/dev/CMakeCache.txt || cmake -B build/dev -DOXCART_TESTS=ON

set-up: configure-tests $(VENV)/.group-lint $(VENV)/.group-test $(BIN)/promtool
