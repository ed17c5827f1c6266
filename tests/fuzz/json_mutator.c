/* Changing bytes mostly breaks the JSON, and tests only its scanner. So where an input parses, most
 * mutations replace, drop, copy or rename one of its values. */
#include "engine/base/json.h"
#include "engine/base/random.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

// clang-format off
static const char *const AWKWARD[] = {
    "null", "true", "false", "[]", "{}", "[[]]", "[null]", "[0]", "[\"\"]", "\"\"", "\"\\u00e9\"",
    "0", "1", "-1", "2", "3", "0.5", "1e-320", "1e15", "1e308", "-1e308", "1e999", "128", "65536",
    "2147483647", "2147483648", "-2147483649", "9223372036854775807", "-9223372036854775808"};
// clang-format on

struct place {
    cJSON *parent;
    cJSON *value;
};

struct draws {
    uint64_t seed;
    uint64_t count;
};

static uint64_t draw(struct draws *draws, uint64_t bound) {
    return random_bits(draws->seed, draws->count++) % bound;
}

/* Walks down at random, so that a long list does not take all the attention. */
static struct place pick(cJSON *root, struct draws *draws) {
    struct place place = {.value = root};
    do {
        int index = (int)draw(draws, cJSON_GetArraySize(place.value));
        place = (struct place){place.value, cJSON_GetArrayItem(place.value, index)};
    } while (place.value->child && draw(draws, 6) > 0);
    return place;
}

static void mutate_text(char **text) {
    char changed[512] = {0};
    size_t length = strnlen(*text, sizeof changed / 2);
    memcpy(changed, *text, length);
    changed[LLVMFuzzerMutate((uint8_t *)changed, max_i64(length, 1), sizeof changed - 1)] = 0;
    free(*text);
    *text = strndup(changed, utf8_valid_length(changed, strlen(changed)));
}

static void replace(struct place place, cJSON *value) {
    free(value->string);
    value->string = place.value->string;
    place.value->string = NULL;
    cJSON_ReplaceItemViaPointer(place.parent, place.value, value);
}

static void mutate(cJSON *root, struct draws *draws) {
    struct place place = pick(root, draws);
    cJSON *value = place.value;
    uint64_t choice = draw(draws, 10);
    if (choice == 0) {
        cJSON_Delete(cJSON_DetachItemViaPointer(place.parent, value));
    } else if (choice == 1) {
        cJSON_AddItemToArray(place.parent, cJSON_Duplicate(value, true));
    } else if (choice == 2) {
        replace(place, cJSON_Duplicate(pick(root, draws).value, true));
    } else if (choice == 3 && value->string) {
        mutate_text(&value->string);
    } else if (choice < 7 && cJSON_IsString(value)) {
        mutate_text(&value->valuestring);
    } else if (choice < 7 && cJSON_IsNumber(value)) {
        replace(place, cJSON_CreateNumber(value->valuedouble + (double)draw(draws, 65) - 32));
    } else {
        replace(place, cJSON_CreateRaw(AWKWARD[draw(draws, COUNT_OF(AWKWARD))]));
    }
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    struct draws draws = {.seed = seed};
    cJSON *root = draw(&draws, 5) > 0 ? cJSON_ParseWithLength((const char *)data, size) : NULL;
    char *text = NULL;
    if (root && root->child) {
        mutate(root, &draws);
        text = cJSON_PrintUnformatted(root);
    }
    if (text && strlen(text) <= max_size) {
        size = strlen(text);
        memcpy(data, text, size);
    } else {
        size = LLVMFuzzerMutate(data, size, max_size);
    }
    free(text);
    cJSON_Delete(root);
    return size;
}
