#include "engine/backend/cpu/kernels/kernels.h"

#include <string.h>

extern const struct kernels kernels_avx512_bf16, kernels_avx512_vnni, kernels_avx512, kernels_avx2,
    kernels_portable;

const struct kernels *kernels_select(const char *name, struct error *error) {
    const struct {
        const struct kernels *kernels;
        bool supported;
    } fastest_first[] = {
#ifdef __x86_64__
        {&kernels_avx512_bf16,
         __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16")},
        {&kernels_avx512_vnni, __builtin_cpu_supports("avx512vnni")},
        {&kernels_avx512, __builtin_cpu_supports("avx512bw")},
        {&kernels_avx2, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")},
#endif
        {&kernels_portable, true},
    };
    for (size_t row = 0; row < COUNT_OF(fastest_first); row++) {
        const struct kernels *kernels = fastest_first[row].kernels;
        if (fastest_first[row].supported &&
            (strcmp(name, "auto") == 0 || strcmp(name, kernels->name) == 0)) {
            return kernels;
        }
    }
    error_set(error, "this CPU cannot run --cpu-isa %s; use auto", name);
    return NULL;
}
