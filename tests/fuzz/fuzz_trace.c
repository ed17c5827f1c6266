/* A trace, analysed alone and among the files of a real profile, compared and merged. */
#include "profiler/analysis/analysis.h"
#include "profiler/analysis/diff.h"
#include "profiler/format/merge.h"
#include "tests/fuzz/fuzz.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#define PEER SEEDS "/trace/0"
#define FRONT SEEDS "/trace/1"

/* cJSON would print any other as null. */
static bool numbers_are_finite(const cJSON *value) {
    bool finite = !cJSON_IsNumber(value) || isfinite(value->valuedouble);
    for (const cJSON *child = value->child; finite && child; child = child->next) {
        finite = numbers_are_finite(child);
    }
    return finite;
}

static void check(cJSON *document, const struct error *error) {
    if (!document) {
        fuzz_expect_refusal(error, "");
        return;
    }
    char *text = cJSON_PrintUnformatted(document);
    EXPECT(text && fuzz_is_utf8(text, strlen(text)) && numbers_are_finite(document));
    free(text);
    cJSON_Delete(document);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *const paths[] = {"trace.json", PEER, FRONT};
    fuzz_write(paths[0], data, size);
    struct error error = {0};
    for (int32_t count = 1; count <= (int32_t)COUNT_OF(paths); count++) {
        check(analysis_run(paths, count, &error), &error);
    }
    check(diff_run(PEER, paths[0], &error), &error);
    unlink("merged.json");
    if (!merge_traces(&(struct merge_options){paths, 2, .output = "merged.json"}, &error)) {
        fuzz_expect_refusal(&error, "");
    }
    return 0;
}
