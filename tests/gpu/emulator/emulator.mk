# The CUDA kernels' own sources, built for the CPU. It needs no CUDA toolkit. Link EMULATED_KERNELS,
# with $(SANITIZE), in place of nvcc's objects; they use no C++ library.
EMULATOR := tests/gpu/emulator
EMULATED_KERNELS := $(patsubst %.cu,build/asan/%.o,$(wildcard engine/backend/cuda/kernels/*.cu)) \
                    $(patsubst %.c,build/asan/%.o,$(wildcard $(EMULATOR)/*.c))
EMULATED_LANGUAGE := -x c++ -std=c++17 -I. -fno-exceptions -fno-rtti -fno-threadsafe-statics \
                     -fno-strict-aliasing -include $(EMULATOR)/platform.h

build/asan/%.o: %.cu | build/packages/test
	@mkdir -p $(@D) && echo 'CXX $< (emulated)'
	@$(CXX) $(EMULATED_LANGUAGE) -Wall -Wextra -Wshadow -Wno-unknown-pragmas -Werror $(SANITIZE) \
	    -fPIC -MMD -MP -c $< -o $@

build/asan/$(EMULATOR)/%.o: FILE_FLAGS := -fPIC
