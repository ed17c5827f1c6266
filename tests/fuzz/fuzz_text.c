/* Any bytes, through each style of tokenizer. The plain one must give them back. */
#include "tests/fuzz/fuzz.h"

#include <string.h>

static const char *const PATHS[] = {SEEDS "/tokenizer_file/0", SEEDS "/tokenizer_file/1",
                                    SEEDS "/tokenizer_file/2", SEEDS "/tokenizer_file/3"};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static struct tokenizer *tokenizers[COUNT_OF(PATHS)];
    const char *text = (const char *)data;
    for (size_t index = 0; index < COUNT_OF(PATHS); index++) {
        struct error error;
        tokenizers[index] =
            tokenizers[index] ? tokenizers[index] : tokenizer_load(PATHS[index], &error);
        EXPECT(tokenizers[index]);
        struct buffer decoded = buffer_make(1 << 24);
        bool ok = fuzz_encode_and_decode(tokenizers[index], text, size, &decoded);
        EXPECT(ok == fuzz_is_utf8(text, size));
        if (ok && index == 0) {
            EXPECT(decoded.length == size && memcmp(buffer_text(&decoded), text, size) == 0);
        }
        buffer_free(&decoded);
    }
    return 0;
}
