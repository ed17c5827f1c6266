/* All that plain C++ cannot say: launches, shared memory and inline PTX. The emulator in
 * tests/gpu/emulator defines the same names, and so runs the kernels' own source on a CPU. */
#pragma once

#include <stdint.h>

struct launch_shape {
    void *stream;
    int64_t blocks;
    int32_t threads;
    uint32_t shared_bytes;
};

#ifdef __CUDACC__

template <auto kernel, typename... Arguments> int launch(launch_shape shape, Arguments... values) {
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(shape.blocks);
    config.blockDim = dim3(shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = static_cast<cudaStream_t>(shape.stream);
    return cudaLaunchKernelEx(&config, kernel, values...);
}

/* A kernel must be granted any shared memory past 48 KiB. */
template <auto kernel> int grant_shared_memory(int32_t bytes) {
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

template <typename Layout> __device__ Layout &shared_memory() {
    extern __shared__ __align__(128) unsigned char shared_bytes[];
    return *reinterpret_cast<Layout *>(shared_bytes);
}

__device__ inline uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* Starts to copy 16 bytes to shared memory, or to zero them without reading `from`. */
__device__ inline void copy_async(void *to, const void *from, bool reads) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(reads ? 16 : 0)
                 : "memory");
}

/* Closes a group of this thread's copies. */
__device__ inline void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Until all but this thread's last `pending` groups have arrived. */
template <int pending> __device__ void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

/* Four 8x8 matrices of bfloat16. Lane 8m + r points at row r of matrix m, and lane 4r + c gets
 * columns 2c and 2c + 1 of row r of each. */
__device__ inline void load_matrices(uint32_t (&pairs)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&pairs)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* sums[16x8] += a[16x16] b[16x8], across a warp, in 8x8 matrices held as load_matrices() leaves
 * them: a's top left, bottom left, top right and bottom right; b's top and bottom, each transposed;
 * and, two floats each, the sums' top and bottom. */
__device__ inline void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_top,
                                    uint32_t b_bottom) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_top), "r"(b_bottom));
}

/* Two bfloat16 values, rounded to nearest. */
__device__ inline uint32_t pack_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline float fast_exp2(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

#endif
