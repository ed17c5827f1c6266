# conda-forge's Nsight Compute holds a working nsys, which needs no GPU. One on PATH comes first.
NSIGHT ?= build/nsight
NSIGHT_VERSION := 2025.3.1
NSIGHT_FOLDER = $(abspath $(NSIGHT))/nsight-compute-$(NSIGHT_VERSION)/host/target-linux-x64

.PHONY: test-nsight
test-nsight: build/rankscope $(VENV)/installed
	if ! command -v nsys >/dev/null && command -v micromamba >/dev/null && [ ! -d $(NSIGHT) ]; then \
	    micromamba create --yes --quiet --prefix $(abspath $(NSIGHT)) --channel conda-forge \
	        nsight-compute=$(NSIGHT_VERSION); fi
	PATH="$$PATH:$(NSIGHT_FOLDER)" $(VENV)/bin/pytest tests/profiler/nsight.py $(ARGS)
