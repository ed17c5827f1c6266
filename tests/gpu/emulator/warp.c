/* A warp's collective instructions, with the layouts that the PTX ISA gives for ldmatrix and for
 * mma.m16n8k16. There, lane 4g + t is thread t of group g. */
#include "tests/gpu/emulator/emulator.h"

/* Operands are registers, or shared memory that was checked: checking again only costs time. */
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

void emulator_sync_warp(void *const operands[EMULATOR_LANES]) {
    (void)operands;
}

void emulator_shuffle_values(void *const operands[EMULATOR_LANES]) {
    for (int lane = 0; lane < EMULATOR_LANES; lane++) {
        struct emulator_shuffle *own = operands[lane];
        const struct emulator_shuffle *source = operands[own->source_lane];
        own->result = source->value;
    }
}

UNCHECKED static void load(void *const operands[EMULATOR_LANES], bool transposed) {
    const uint16_t *rows[4][8];
    for (int lane = 0; lane < EMULATOR_LANES; lane++) {
        const struct emulator_matrices *own = operands[lane];
        emulator_check_shared(own->row);
        rows[lane / 8][lane % 8] = own->row;
    }
    for (int lane = 0; lane < EMULATOR_LANES; lane++) {
        const struct emulator_matrices *own = operands[lane];
        int group = lane / 4;
        int even = lane % 4 * 2;
        for (int matrix = 0; matrix < 4; matrix++) {
            const uint16_t **row = rows[matrix];
            uint32_t low = transposed ? row[even][group] : row[group][even];
            uint32_t high = transposed ? row[even + 1][group] : row[group][even + 1];
            own->pairs[matrix] = high << 16 | low;
        }
    }
}

void emulator_load_matrices(void *const operands[EMULATOR_LANES]) {
    load(operands, false);
}

void emulator_load_transposed(void *const operands[EMULATOR_LANES]) {
    load(operands, true);
}

union element {
    uint32_t bits;
    float value;
};

UNCHECKED static float element(const uint32_t *pairs, int index) {
    uint32_t pair = pairs[index / 2];
    return (union element){.bits = index % 2 ? pair & 0xffff0000 : pair << 16}.value;
}

UNCHECKED void emulator_multiply_add(void *const operands[EMULATOR_LANES]) {
    float a[16][16];
    float b[16][8];
    for (int lane = 0; lane < EMULATOR_LANES; lane++) {
        const struct emulator_product *own = operands[lane];
        int group = lane / 4;
        int even = lane % 4 * 2;
        for (int index = 0; index < 8; index++) {
            a[group + index / 2 % 2 * 8][even + index % 2 + index / 4 * 8] = element(own->a, index);
        }
        for (int index = 0; index < 4; index++) {
            b[even + index % 2 + index / 2 * 8][group] = element(own->b, index);
        }
    }
    float product[16][8] = {0};
    for (int row = 0; row < 16; row++) {
        for (int depth = 0; depth < 16; depth++) {
            for (int column = 0; column < 8; column++) {
                product[row][column] += a[row][depth] * b[depth][column];
            }
        }
    }
    for (int lane = 0; lane < EMULATOR_LANES; lane++) {
        const struct emulator_product *own = operands[lane];
        for (int index = 0; index < 4; index++) {
            own->sums[index] += product[lane / 4 + index / 2 * 8][lane % 4 * 2 + index % 2];
        }
    }
}
