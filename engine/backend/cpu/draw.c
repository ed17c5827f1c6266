#include "engine/backend/cpu/draw.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum {
    RUN_TOKENS = 512, /* summed in floats */
    GATHER_TOKENS = 32,
    FLOOR_FACTOR = 16,
    DIGIT_BITS = 10,
    DIGIT_VALUES = 1 << DIGIT_BITS,
    WEIGHT_BITS = 30 /* of a float up to 1 */
};

/* Tokens are measured in number for top_k, and in weight for the rest. */
enum measure {
    BY_NUMBER,
    BY_WEIGHT
};

/* The tokens that are still in the draw: those that weigh at least `least`. */
struct field {
    const struct kernels *kernels;
    const float *weights;
    int32_t count;
    float least;
};

static inline float measure_token(float weight, float least, enum measure measure) {
    float amount = measure == BY_WEIGHT ? weight : 1;
    return weight >= least ? amount : 0;
}

static float measure_tokens(struct field field, int32_t first, int32_t most, enum measure measure) {
    return field.kernels->tally(field.weights + first, min_i64(most, field.count - first),
                                field.least, measure == BY_WEIGHT);
}

static double measure_field(struct field field, enum measure measure) {
    double total = 0;
    for (int32_t first = 0; first < field.count; first += RUN_TOKENS) {
        total += measure_tokens(field, first, RUN_TOKENS, measure);
    }
    return total;
}

static int32_t gather(struct field field, float *gathered) {
    int32_t count = 0;
    for (int32_t first = 0; first < field.count; first += GATHER_TOKENS) {
        bool any = measure_tokens(field, first, GATHER_TOKENS, BY_NUMBER) > 0;
        int32_t end = any ? min_i64(first + GATHER_TOKENS, field.count) : first;
        for (int32_t token = first; token < end; token++) {
            gathered[count] = field.weights[token];
            count += field.weights[token] >= field.least;
        }
    }
    return count;
}

/* The weight at which the heaviest reach `target`. Positive floats sort as their bits do, so it is
 * found a digit at a time, from the top. */
static float select_weight(const float *weights, int32_t count, enum measure measure,
                           double target) {
    uint32_t cut = 0;
    for (int shift = WEIGHT_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double amounts[DIGIT_VALUES] = {0};
        for (int32_t index = 0; index < count; index++) {
            uint32_t bits;
            memcpy(&bits, &weights[index], sizeof bits);
            if ((bits ^ cut) >> (shift + DIGIT_BITS) == 0) {
                amounts[(bits >> shift) % DIGIT_VALUES] +=
                    measure_token(weights[index], 0, measure);
            }
        }
        uint32_t digit = DIGIT_VALUES - 1;
        for (; digit > 0 && amounts[digit] < target; digit--) {
            target -= amounts[digit];
        }
        cut |= digit << shift;
    }
    float weight;
    memcpy(&weight, &cut, sizeof weight);
    return weight;
}

/* The same for a field. A floor is first lowered until enough lies above it, which is usually a
 * small part of the vocabulary. */
static float find_cut(struct field field, enum measure measure, double target, float *scratch) {
    struct field top = {field.kernels, field.weights, field.count, 1};
    do {
        top.least = fmaxf(top.least / FLOOR_FACTOR, field.least);
    } while (top.least > field.least && measure_field(top, measure) < target);
    return fmaxf(select_weight(scratch, gather(top, scratch), measure, target), top.least);
}

int32_t draw_token(const struct kernels *kernels, const float *weights, int32_t count,
                   const struct sampling *sampling, double unit, float *scratch) {
    struct field field = {kernels, weights, count, fmaxf(sampling->min_p, FLT_MIN)};
    if (sampling->top_k > 0 && sampling->top_k < count) {
        field.least = find_cut(field, BY_NUMBER, sampling->top_k, scratch);
    }
    if (sampling->top_p < 1) {
        double target = fmax(sampling->top_p * measure_field(field, BY_WEIGHT), 1);
        field.least = find_cut(field, BY_WEIGHT, target, scratch);
    }
    double remaining = unit * measure_field(field, BY_WEIGHT);
    int32_t first = 0;
    for (float run;
         first < count && (run = measure_tokens(field, first, RUN_TOKENS, BY_WEIGHT)) <= remaining;
         first += RUN_TOKENS) {
        remaining -= run;
    }
    int32_t drawn = -1;
    int32_t end = min_i64(first + RUN_TOKENS, count);
    for (int32_t token = first; token < end && remaining >= 0; token++) {
        drawn = weights[token] >= field.least ? token : drawn;
        remaining -= measure_token(weights[token], field.least, BY_WEIGHT);
    }
    return drawn;
}
