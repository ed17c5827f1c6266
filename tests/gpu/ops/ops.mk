# make test-planted-bugs   shows that the operation cases catch bugs planted in the kernels
ifneq ($(NVCC),)
CUDA_CASES := $(wildcard tests/gpu/ops/*.c) $(OPERATION_CASES)
EMULATED_CASES := $(CUDA_CASES:%.c=build/asan/%.o) $(CUDA_ON_DOUBLE) build/asan/librankscope.a

$(foreach kind,asan release lint,build/$(kind)/tests/gpu/ops/%): FILE_FLAGS := $(CUDA_INCLUDES)

build/asan/test_cuda: $(EMULATED_CASES)
	@$(CC) $(SANITIZE) $^ $(LIBRARIES) -lcmocka -o $@

build/release/kit/test_cuda: $(CUDA_CASES:%.c=build/release/%.o) $(CUDA_BACKEND) \
                             build/release/librankscope.a

test: build/asan/test_cuda $(CUDA_KERNELS)

.PHONY: test-planted-bugs
test-planted-bugs: $(EMULATED_CASES) $(VENV)/installed
	COMPILE='$(CXX) $(EMULATED_LANGUAGE) $(SANITIZE)' \
	LINK='$(CC) $(SANITIZE) $(EMULATED_CASES) $(LIBRARIES) -lcmocka' \
	    $(VENV)/bin/pytest tests/gpu/ops/check_planted_bugs.py $(ARGS)
endif
