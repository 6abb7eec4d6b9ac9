VENV := .venv
JOBS ?= $(shell nproc)

.PHONY: build
build: build/dev/build.ninja
	cmake --build build/dev -j $(JOBS)

build/dev/build.ninja:
	cmake -S . -B build/dev -G Ninja -DOXCART_TESTS=ON -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python
