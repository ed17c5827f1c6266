/* Where the emulator meets the double of the CUDA runtime. An emulated launcher describes its
 * launch and hands it to the double, which checks it, keeps a copy in a stream or a graph, and has
 * the emulator run that copy whenever its turn comes. Device pointers are plain host pointers. */
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* It owns nothing: copy it by assignment, and run it any number of times. */
struct emulated_launch {
    const char *name; /* static */
    uint32_t grid[3];
    uint32_t block[3];
    uint32_t shared_bytes;
    uint32_t shared_limit_bytes; /* 48 KiB, or what kernels_initialize() granted this kernel */
    void (*thread_main)(const void *arguments);
    __attribute__((aligned(16))) unsigned char arguments[512];
};

/* The double defines it, as it would cudaLaunchKernel: a cudaStream_t in, a cudaError_t out. */
int emulated_launch_enqueue(void *stream, const struct emulated_launch *launch);

/* Runs every block to its end on the calling thread; threads of the host may call at once. A kernel
 * that breaks a rule of the device aborts the process with the reason. */
void emulator_run(const struct emulated_launch *launch);

#ifdef __cplusplus
}
#endif
