#include "engine/backend/device.h"

#include "engine/backend/cpu/cpu.h"
#include "engine/backend/cuda/cuda.h"
#include "engine/base/file.h"
#include "engine/base/log.h"

#include <dlfcn.h>
#include <libgen.h>
#include <stdlib.h>

static bool choose_cuda(const struct backend_options *options, struct device_choice *choice,
                        struct error *error) {
    if (options->int8_weights) {
        return FAIL(error, "--quantization int8 runs only on the CPU; leave it out to use a GPU");
    }
    char program[PATH_MAX];
    char path[PATH_MAX];
    if (!realpath("/proc/self/exe", program)) {
        return FAIL_ERRNO(error, "cannot find this program's folder");
    }
    if (!path_format(path, error, "%s/rankscope-cuda.so", dirname(program))) {
        return false;
    }
    if (!file_exists(path)) {
        return FAIL(error, "there is no %s; run make with the CUDA toolkit's nvcc on PATH", path);
    }
    void *module = dlopen(path, RTLD_NOW);
    __typeof__(cuda_backend_check) *check = module ? dlsym(module, "cuda_backend_check") : NULL;
    if (!check) {
        return FAIL(error, "%s; put the CUDA libraries on LD_LIBRARY_PATH", dlerror());
    }
    *choice = (struct device_choice){dlsym(module, "cuda_backend_create"), module};
    return check(&options->shape, error);
}

bool device_choose(enum device_kind wanted, const struct backend_options *options,
                   struct device_choice *choice, struct error *error) {
    if (wanted == DEVICE_CUDA) {
        return choose_cuda(options, choice, error) || FAIL_CONTEXT(error, "--device cuda");
    }
    if (wanted == DEVICE_AUTO && dlopen("libcuda.so.1", RTLD_LAZY)) {
        if (choose_cuda(options, choice, error)) {
            return true;
        }
        if (options->rank == 0) {
            log_warning("running on the CPU: %s", error->message);
        }
    }
    *choice = (struct device_choice){.create = cpu_backend_create};
    return true;
}
