#include "server/text/tokenizer/added_tokens.h"

#include <utf8proc.h>

/* Nodes are numbered from 1. */
struct node {
    uint32_t first_child;
    uint32_t next_sibling;
    struct added_token token; /* the id is -1 where no token ends */
    uint8_t byte;
};

static struct node *node_at(const struct added_tokens *tokens, uint32_t number) {
    return (struct node *)tokens->nodes.data + number - 1;
}

/* The node that `byte` leads to from `parent` (0 is the root), or 0. */
static uint32_t follow(const struct added_tokens *tokens, uint32_t parent, uint8_t byte) {
    uint32_t child = parent ? node_at(tokens, parent)->first_child : tokens->roots[byte];
    while (child && node_at(tokens, child)->byte != byte) {
        child = node_at(tokens, child)->next_sibling;
    }
    return child;
}

static uint32_t add_child(struct added_tokens *tokens, uint32_t parent, uint8_t byte) {
    struct node node = {.token.id = -1, .byte = byte};
    tokens->nodes.max_bytes = UINT32_MAX;
    buffer_append(&tokens->nodes, &node, sizeof node);
    if (tokens->nodes.failed) {
        return 0;
    }
    uint32_t child = tokens->nodes.length / sizeof node;
    uint32_t *link = parent ? &node_at(tokens, parent)->first_child : &tokens->roots[byte];
    node_at(tokens, child)->next_sibling = *link;
    *link = child;
    return child;
}

bool added_tokens_insert(struct added_tokens *tokens, const char *content, size_t length,
                         struct added_token token) {
    uint32_t number = 0;
    for (size_t at = 0; at < length; at++) {
        uint32_t child = follow(tokens, number, content[at]);
        number = child ? child : add_child(tokens, number, content[at]);
        if (!number) {
            return false;
        }
    }
    node_at(tokens, number)->token = token;
    return true;
}

void added_tokens_free(struct added_tokens *tokens) {
    buffer_free(&tokens->nodes);
}

static bool is_space(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP) ||
           (character >= '\t' && character <= '\r') || character == 0x85;
}

/* Letters, marks, digits, letter-like numbers, connectors and the two joiners. */
static bool is_word_character(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || character == 0x200c || character == 0x200d;
}

/* The width of the character at `at` if it passes the test, else 0. */
static size_t width_after(const char *text, size_t length, size_t at, bool test(int32_t)) {
    if (at == length) {
        return 0;
    }
    int32_t character;
    size_t width = utf8proc_iterate((const uint8_t *)text + at, length - at, &character);
    return test(character) ? width : 0;
}

/* The same for the character that ends at `end`. */
static size_t width_before(const char *text, size_t end, bool test(int32_t)) {
    size_t start = end > 0 ? end - 1 : 0;
    while (start > 0 && (text[start] & 0xc0) == 0x80) {
        start--;
    }
    return width_after(text, end, start, test);
}

static const struct added_token *longest_at(const struct added_tokens *tokens, const char *text,
                                            size_t length, size_t start, size_t *end) {
    const struct added_token *longest = NULL;
    uint32_t number = 0;
    for (size_t at = start; at < length; at++) {
        number = follow(tokens, number, text[at]);
        if (!number) {
            break;
        }
        if (node_at(tokens, number)->token.id >= 0) {
            longest = &node_at(tokens, number)->token;
            *end = at + 1;
        }
    }
    return longest;
}

static struct added_match take_spaces(const struct added_token *token, const char *text,
                                      size_t length, size_t from, struct added_match match) {
    for (size_t width = token->lstrip; width > 0 && match.start > from; match.start -= width) {
        width = width_before(text, match.start, is_space);
    }
    for (size_t width = token->rstrip; width > 0; match.end += width) {
        width = width_after(text, length, match.end, is_space);
    }
    return match;
}

struct added_match added_tokens_find(const struct added_tokens *tokens, const char *text,
                                     size_t length, size_t from) {
    for (size_t start = from, end = from; start < length; start = end) {
        end = start + 1;
        const struct added_token *token = longest_at(tokens, text, length, start, &end);
        if (!token) {
            continue;
        }
        if (token->single_word && (width_before(text, start, is_word_character) ||
                                   width_after(text, length, end, is_word_character))) {
            continue;
        }
        return take_spaces(token, text, length, from, (struct added_match){start, end, token->id});
    }
    return (struct added_match){length, length, -1};
}
