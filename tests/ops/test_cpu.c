/* The operation cases on every kernel table that this CPU runs, and on the AVX-512 ones under
 * SIMDe. */
#include "engine/backend/cpu/cpu.h"
#include "engine/backend/cpu/kernels/kernels.h"
#include "tests/ops/cases.h"

#include <stdio.h>
#include <string.h>

extern const struct kernels emulated_avx512, emulated_avx512_bf16;

static struct backend *create(const void *kernels, const struct backend_options *options,
                              struct error *error) {
    return cpu_backend_create_on(kernels, options, error);
}

static void write_values(struct activations to, enum precision precision, const float *values,
                         int64_t count) {
    (void)precision;
    memcpy(to.data, values, count * sizeof *values);
}

static void read_values(struct activations from, enum precision precision, float *values,
                        int64_t count) {
    (void)precision;
    memcpy(values, from.data, count * sizeof *values);
}

static int run(const char *name, const struct kernels *kernels) {
    return run_operation_cases(&(struct device_under_test){
        .name = name,
        .variant = kernels,
        .create = create,
        .write = write_values,
        .read = read_values,
        .tolerance = 2e-6,
        .batch_invariant = true,
    });
}

int main(void) {
    const char *names[] = {"portable", "avx2", "avx512", "avx512_bf16"};
    int failed = 0;
    for (size_t index = 0; index < COUNT_OF(names); index++) {
        struct error error;
        const struct kernels *kernels = kernels_select(names[index], &error);
        if (kernels) {
            failed += run(names[index], kernels);
        } else {
            printf("SKIPPED: %s on real hardware, which this CPU is not\n", names[index]);
        }
    }
    failed += run("avx512, emulated", &emulated_avx512);
    failed += run("avx512_bf16, emulated", &emulated_avx512_bf16);
    return failed > 0;
}
