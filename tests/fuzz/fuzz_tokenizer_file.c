/* A tokenizer.json. One that is accepted must encode and decode a text. */
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char TEXT[] =
        "<s> Hello  the wor\0ld's 1234 e\xcc\x81 世界 🙂\r\n<|endoftext|>a<x> b";
    fuzz_write("tokenizer.json", data, size);
    struct error error = {0};
    struct tokenizer *tokenizer = tokenizer_load("tokenizer.json", &error);
    if (!tokenizer) {
        fuzz_expect_refusal(&error, "tokenizer.json");
        return 0;
    }
    struct buffer decoded = buffer_make(1 << 24);
    fuzz_encode_and_decode(tokenizer, TEXT, sizeof TEXT - 1, &decoded);
    buffer_free(&decoded);
    tokenizer_destroy(tokenizer);
    return 0;
}
