#include "engine/backend/cpu/draw.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum {
    DIGIT_BITS = 10,
    DIGIT_VALUES = 1 << DIGIT_BITS,
    WEIGHT_BITS = 30 /* of a float up to 1 */
};

/* Keeps the order. Returns how many are left. */
static int32_t keep_from(struct candidate *candidates, int32_t count, float least) {
    int32_t kept = 0;
    for (int32_t index = 0; index < count; index++) {
        candidates[kept] = candidates[index];
        kept += candidates[index].weight >= least;
    }
    return kept;
}

static double total_weight(const struct candidate *candidates, int32_t count) {
    double total = 0;
    for (int32_t index = 0; index < count; index++) {
        total += candidates[index].weight;
    }
    return total;
}

/* The weight at which the heaviest candidates reach `target`, in number or in total weight.
 * Positive floats sort as their bits do, so it is found a digit at a time, from the top. */
static float find_cut(const struct candidate *candidates, int32_t count, bool by_weight,
                      double target) {
    uint32_t cut = 0;
    for (int shift = WEIGHT_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double amounts[DIGIT_VALUES] = {0};
        for (int32_t index = 0; index < count; index++) {
            uint32_t bits;
            memcpy(&bits, &candidates[index].weight, sizeof bits);
            if ((bits ^ cut) >> (shift + DIGIT_BITS) == 0) {
                amounts[(bits >> shift) % DIGIT_VALUES] += by_weight ? candidates[index].weight : 1;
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

int32_t draw_token(const float *weights, int32_t count, const struct sampling *sampling,
                   double unit, struct candidate *candidates) {
    float least = fmaxf(sampling->min_p, FLT_MIN);
    int32_t left = 0;
    for (int32_t token = 0; token < count; token++) {
        candidates[left] = (struct candidate){weights[token], token};
        left += weights[token] >= least;
    }
    if (sampling->top_k > 0 && sampling->top_k < left) {
        left = keep_from(candidates, left, find_cut(candidates, left, false, sampling->top_k));
    }
    if (sampling->top_p < 1 && left > 1) {
        double total = total_weight(candidates, left);
        /* Those under this together weigh less than the part that is cut: usually nearly all. */
        left = keep_from(candidates, left, fmin((1 - sampling->top_p) * total / left, 1));
        left = keep_from(candidates, left,
                         find_cut(candidates, left, true, fmax(sampling->top_p * total, 1)));
    }
    double remaining = unit * total_weight(candidates, left);
    for (int32_t index = 0; index < left; index++) {
        remaining -= candidates[index].weight;
        if (remaining < 0 || index == left - 1) {
            return candidates[index].token;
        }
    }
    return -1;
}
