/* The part of CUDA C++ that the kernels use, and the names of their platform.cuh, for a host's C++
 * compiler. The build puts it before each kernel's source. */
#pragma once

#include "engine/backend/cuda/kernels/platform.cuh"
#include "engine/base/bfloat16.h"
#include "tests/gpu/emulator/emulator.h"

#include <math.h>
#include <string.h>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define threadIdx emulator_place.thread
#define blockIdx emulator_place.block
#define blockDim emulator_place.block_size
#define gridDim emulator_place.grid_size

/* Aligned as on the device, so that UBSan catches a misaligned access. */
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

/* --- Launches */

template <auto kernel> inline uint32_t granted_shared_bytes = 48 << 10;

template <auto kernel> int grant_shared_memory(int32_t bytes) {
    constexpr int32_t SMALLEST_LIMIT = 99 << 10; /* of the chips from sm_80 on */
    constexpr int INVALID_VALUE = 1;
    granted_shared_bytes<kernel> = bytes;
    return bytes <= SMALLEST_LIMIT ? 0 : INVALID_VALUE;
}

/* The compiler calls this function "... [with auto kernel = NAME]". */
template <auto kernel> const char *name_of() {
    static char name[128];
    const char *start = strstr(__PRETTY_FUNCTION__, "= ") + 2;
    return static_cast<char *>(memcpy(name, start, strlen(start) - 1));
}

template <auto kernel, typename... Arguments> int launch(launch_shape shape, Arguments... values) {
    auto call = [=] { kernel(values...); };
    emulated_launch described = {
        name_of<kernel>(),
        {static_cast<uint32_t>(shape.blocks), 1, 1},
        {static_cast<uint32_t>(shape.threads), 1, 1},
        shape.shared_bytes,
        granted_shared_bytes<kernel>,
        [](const void *arguments) { (*static_cast<const decltype(call) *>(arguments))(); },
        {},
    };
    static_assert(sizeof call <= sizeof described.arguments);
    memcpy(described.arguments, &call, sizeof call);
    return emulated_launch_enqueue(shape.stream, &described);
}

/* --- Memory. Only one thread runs at a time, so an atomic is a plain access. */

template <typename Layout> Layout &shared_memory() {
    return *static_cast<Layout *>(emulator_place.shared);
}

inline void copy_async(void *to, const void *from, bool reads) {
    emulator_copy_async(to, from, reads);
}

inline void commit_copies() {
    emulator_commit_copies();
}

template <int pending> void wait_for_copies() {
    emulator_wait_for_copies(pending);
}

template <typename T> T __ldcs(const T *address) {
    return *address;
}

inline void __threadfence() {
}

template <typename T> T exchange(T *address, T value) {
    T before = *address;
    *address = value;
    return before;
}

template <typename T> T atomicAdd(T *address, T value) {
    return exchange(address, *address + value);
}

template <typename T> T atomicOr(T *address, T value) {
    return exchange(address, *address | value);
}

inline uint32_t atomicInc(uint32_t *address, uint32_t last) {
    return exchange(address, *address >= last ? 0 : *address + 1);
}

/* --- Barriers and collectives, always of whole warps */

inline void __syncthreads(int line = __builtin_LINE()) {
    emulator_barrier(line);
}

inline void __syncwarp() {
    emulator_join_warp(emulator_sync_warp, nullptr);
}

template <typename T> T __shfl_sync(uint32_t, T value, uint32_t source_lane) {
    emulator_shuffle operands = {0, source_lane % EMULATOR_LANES, 0};
    memcpy(&operands.value, &value, sizeof value);
    emulator_join_warp(emulator_shuffle_values, &operands);
    memcpy(&value, &operands.result, sizeof value);
    return value;
}

template <typename T> T __shfl_xor_sync(uint32_t mask, T value, uint32_t bits) {
    return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

template <typename T> T __shfl_up_sync(uint32_t mask, T value, uint32_t distance) {
    uint32_t lane = threadIdx.x % EMULATOR_LANES;
    return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}

inline void load_matrices(uint32_t (&pairs)[4], const void *row) {
    emulator_matrices operands = {static_cast<const uint16_t *>(row), pairs};
    emulator_join_warp(emulator_load_matrices, &operands);
}

inline void load_matrices_transposed(uint32_t (&pairs)[4], const void *row) {
    emulator_matrices operands = {static_cast<const uint16_t *>(row), pairs};
    emulator_join_warp(emulator_load_transposed, &operands);
}

inline void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_top,
                         uint32_t b_bottom) {
    emulator_product operands = {sums, a, {b_top, b_bottom}};
    emulator_join_warp(emulator_multiply_add, &operands);
}

/* --- Arithmetic. The device's fast functions are a few bits less exact than these. */

#define __expf expf
#define fast_exp2 exp2f

inline int32_t min(int32_t a, int32_t b) {
    return a < b ? a : b;
}

inline int32_t max(int32_t a, int32_t b) {
    return a > b ? a : b;
}

inline float __fdividef(float dividend, float divisor) {
    return dividend / divisor;
}

inline float rsqrtf(float value) {
    return 1 / sqrtf(value);
}

inline float __uint_as_float(uint32_t bits) {
    return __builtin_bit_cast(float, bits);
}

inline uint32_t __float_as_uint(float value) {
    return __builtin_bit_cast(uint32_t, value);
}

inline uint32_t pack_pair(float low, float high) {
    auto narrow = [](float value) -> uint32_t {
        return isnan(value) ? 0x7fff : bf16_from_float(value);
    };
    return narrow(high) << 16 | narrow(low);
}
