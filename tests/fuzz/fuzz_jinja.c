/* A chat template. Whatever it does must end within its limits, and give UTF-8. */
#include "server/text/jinja/jinja.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static cJSON *variables;
    struct error error = {0};
    variables = variables ? variables : json_read_file(SEEDS "/variables.json", &error);
    EXPECT(variables);
    if (!fuzz_is_utf8((const char *)data, size)) {
        return 0;
    }
    struct jinja *jinja = jinja_compile((const char *)data, size, &error);
    struct buffer output = buffer_make(1 << 16);
    if (jinja && jinja_render(jinja, NULL, variables, &output, &error)) {
        EXPECT(fuzz_is_utf8(buffer_text(&output), output.length));
    } else {
        fuzz_expect_refusal(&error, "");
    }
    buffer_free(&output);
    if (jinja) {
        jinja_destroy(jinja);
    }
    return 0;
}
