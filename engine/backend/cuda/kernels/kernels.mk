# CUDA_KERNELS: nvcc's objects, with machine code for sm_80 and sm_90 and PTX for later chips. They
# need the CUDA runtime and no C++ library. Beside each, a .log holds what ptxas says of its kernels.
CUDA_KERNELS := $(patsubst %.cu,build/release/%.o,$(wildcard engine/backend/cuda/kernels/*.cu))
NVCC_FLAGS := -std=c++17 -I. -O3 -lineinfo --resource-usage \
              -gencode arch=compute_80,code=sm_80 -gencode 'arch=compute_90,code=[sm_90,compute_90]' \
              -Xcompiler -fPIC,-fno-exceptions,-fno-threadsafe-statics

build/release/%.o: %.cu
	@mkdir -p $(@D) && echo 'NVCC $<'
	@$(NVCC) $(NVCC_FLAGS) -MMD -MP -c $< -o $@ 2>$(@:.o=.log) || { cat $(@:.o=.log); exit 1; }
