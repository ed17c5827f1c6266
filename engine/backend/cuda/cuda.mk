# The CUDA module, built where nvcc is found. NVCC=/path/to/nvcc picks a toolkit, and NVCC= none.
NVCC ?= $(shell command -v nvcc)

ifneq ($(NVCC),)
CUDA_HOME ?= $(abspath $(dir $(NVCC))..)

# NVTX is headers alone, so the CPU back end gets its ranges from the toolkit too.
%/engine/trace/nvtx.o %/engine/trace/nvtx.ok: FILE_FLAGS := -isystem $(CUDA_HOME)/include
endif
