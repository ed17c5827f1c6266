/* cmocka with the headers that it needs first, and seeded random numbers. */
#pragma once

#include "engine/base/error.h"
#include "engine/base/random.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#include <cmocka.h>

/* Fails the test with a message. Unlike cmocka's own, it is known not to return. */
#define REQUIRE(condition, ...)                                                                    \
    ((condition) ? (void)0                                                                         \
                 : (print_error("ERROR: " __VA_ARGS__), print_error("\n"), fail(), abort()))

struct dice {
    uint64_t seed;
    uint64_t rolls;
};

/* From `least` to `most`, both included. */
static inline int32_t roll(struct dice *dice, int32_t least, int32_t most) {
    return least + random_bits(dice->seed, dice->rolls++) % (most - least + 1);
}

/* In [-1, 1). */
static inline double roll_signed(struct dice *dice) {
    return 2 * random_unit(dice->seed, dice->rolls++) - 1;
}
