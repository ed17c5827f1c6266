#include "server/text/jinja/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

enum {
    PRINTF_STEPS = 4,
    SHARP_S = 0xdf,
    NEXT_LINE = 0x85,
    LINE_SEPARATOR = 0x2028,
    PARAGRAPH_SEPARATOR = 0x2029,
};

void jinja_write_code_point(struct run *run, struct store *out, int32_t code_point) {
    utf8proc_uint8_t bytes[4];
    jinja_append(run, out, bytes, utf8proc_encode_char(code_point, bytes));
}

void jinja_write_repeated(struct run *run, struct store *out, struct text text, int64_t times) {
    if (times <= 0 || text.length == 0) {
        return;
    }
    size_t start = out->length;
    jinja_write(run, out, text);
    for (int64_t done = 1; done < times; done *= 2) {
        jinja_append(run, out, out->data + start, min_i64(done, times - done) * text.length);
    }
}

void jinja_printf(struct run *run, struct store *out, const char *format, ...) {
    char piece[512];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(piece, sizeof piece, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= (int)sizeof piece) {
        jinja_fail(run, "a formatted number passed the limit of %zu bytes", sizeof piece - 1);
    }
    jinja_spend(run, PRINTF_STEPS + length / 4);
    jinja_append(run, out, piece, length);
}

const char *jinja_terminated(struct run *run, struct text text) {
    return memcpy(jinja_allocate(run, text.length + 1), text.data, text.length);
}

static bool is_continuation(char byte) {
    return (byte & 0xc0) == 0x80;
}

static size_t previous_offset(struct text text, size_t offset) {
    do {
        offset--;
    } while (offset > 0 && is_continuation(text.data[offset]));
    return offset;
}

int32_t jinja_next_code_point(struct text text, size_t *offset) {
    const utf8proc_uint8_t *bytes = (const utf8proc_uint8_t *)text.data + *offset;
    int32_t code_point = bytes[0];
    int64_t width =
        bytes[0] < 0x80 ? 1 : utf8proc_iterate(bytes, text.length - *offset, &code_point);
    *offset += max_i64(width, 1);
    return code_point;
}

static bool is_line_break(int32_t code_point) {
    return (code_point >= '\n' && code_point <= '\r') ||
           (code_point >= 0x1c && code_point <= 0x1e) || code_point == NEXT_LINE ||
           code_point == LINE_SEPARATOR || code_point == PARAGRAPH_SEPARATOR;
}

bool jinja_is_space(int32_t code_point) {
    return is_line_break(code_point) || code_point == '\t' || code_point == 0x1f ||
           utf8proc_category(code_point) == UTF8PROC_CATEGORY_ZS;
}

int64_t jinja_count_code_points(struct run *run, struct text text) {
    jinja_spend_bytes(run, text.length);
    int64_t count = 0;
    for (size_t offset = 0; offset < text.length; offset++) {
        count += !is_continuation(text.data[offset]);
    }
    return count;
}

size_t jinja_offset_of(struct run *run, struct text text, int64_t index) {
    if (index >= (int64_t)text.length) {
        return text.length;
    }
    size_t start = index < 0 ? text.length : 0;
    size_t offset = start;
    for (; index > 0 && offset < text.length; index--) {
        jinja_next_code_point(text, &offset);
    }
    for (; index < 0 && offset > 0; index++) {
        offset = previous_offset(text, offset);
    }
    jinja_spend_bytes(run, offset > start ? offset - start : start - offset);
    return offset;
}

static int64_t find_last(struct run *run, struct text text, struct text needle) {
    for (int64_t offset = (int64_t)text.length - (int64_t)needle.length; offset >= 0; offset--) {
        if (needle.length == 0 || text.data[offset] == needle.data[0]) {
            jinja_spend_bytes(run, needle.length);
            if (text_starts_with(text_from(text, offset), needle)) {
                return offset;
            }
        }
    }
    return -1;
}

int64_t jinja_find(struct run *run, struct text text, struct text needle, enum sides side) {
    if (side == SIDE_RIGHT) {
        int64_t offset = find_last(run, text, needle);
        jinja_spend_bytes(run, text.length - max_i64(offset, 0));
        return offset;
    }
    const char *found = memmem(text.data, text.length, needle.data, needle.length);
    jinja_spend_bytes(run, found ? found - text.data + needle.length : text.length);
    return found ? found - text.data : -1;
}

/* Whether to strip the code point at `*offset`, which moves past it. */
static bool is_stripped(struct run *run, struct text text, size_t *offset, const struct text *set) {
    size_t start = *offset;
    int32_t code_point = jinja_next_code_point(text, offset);
    if (set) {
        return jinja_find(run, *set, text_between(text, start, *offset), SIDE_LEFT) >= 0;
    }
    return jinja_is_space(code_point);
}

struct text jinja_strip(struct run *run, struct text text, const struct text *set,
                        enum sides sides) {
    size_t start = 0;
    size_t end = text.length;
    for (size_t next = 0; (sides & SIDE_LEFT) && start < end; start = next) {
        if (!is_stripped(run, text, &next, set)) {
            break;
        }
    }
    for (; (sides & SIDE_RIGHT) && start < end; end = previous_offset(text, end)) {
        size_t last = previous_offset(text, end);
        if (!is_stripped(run, text, &last, set)) {
            break;
        }
    }
    jinja_spend_bytes(run, 4 * (start + text.length - end));
    return text_between(text, start, end);
}

struct text jinja_replace(struct run *run, struct text text, struct text old, struct text new,
                          int64_t limit) {
    struct store out = {0};
    size_t copied = 0;
    size_t searched = 0;
    for (int64_t done = 0; done != limit; done++) {
        int64_t found = jinja_find(run, text_from(text, searched), old, SIDE_LEFT);
        if (found < 0) {
            break;
        }
        jinja_write(run, &out, text_between(text, copied, searched + found));
        jinja_write(run, &out, new);
        searched += found + old.length;
        copied = searched;
        if (searched == text.length) {
            break;
        }
        if (old.length == 0) {
            jinja_next_code_point(text, &searched);
        }
    }
    if (out.length == 0) {
        return text_from(text, copied);
    }
    jinja_write(run, &out, text_from(text, copied));
    return text_stored(&out);
}

struct text jinja_take_line(struct run *run, struct text *rest, bool keep_end) {
    size_t end = 0;
    size_t next = 0;
    while (end < rest->length && !is_line_break(jinja_next_code_point(*rest, &next))) {
        end = next;
    }
    next += text_starts_with(text_from(*rest, end), text_of("\r\n"));
    jinja_spend_bytes(run, next);
    struct text line = text_between(*rest, 0, keep_end ? next : end);
    *rest = text_from(*rest, next);
    return line;
}

static bool raises_next(int32_t code_point, enum letter_case style) {
    utf8proc_category_t category = utf8proc_category(code_point);
    switch (style) {
    case CASE_TITLE:
        return category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LT;
    case CASE_WORDS:
        return jinja_is_space(code_point) ||
               (code_point > 0 && code_point < 0x80 && strchr("-({[<", code_point));
    default:
        return style == CASE_UPPER;
    }
}

struct text jinja_change_case(struct run *run, struct text text, enum letter_case style) {
    jinja_spend(run, text.length / 4);
    struct store out = {0};
    bool raised = style != CASE_LOWER;
    for (size_t offset = 0; offset < text.length;) {
        int32_t code_point = jinja_next_code_point(text, &offset);
        if (raised && code_point == SHARP_S) {
            jinja_write(run, &out,
                        text_of(style == CASE_UPPER || style == CASE_WORDS ? "SS" : "Ss"));
        } else {
            jinja_write_code_point(
                run, &out, raised ? utf8proc_toupper(code_point) : utf8proc_tolower(code_point));
        }
        raised = raises_next(code_point, style);
    }
    return text_stored(&out);
}

struct text jinja_escape_html(struct run *run, struct text text) {
    static const char *const entities[][2] = {
        {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"},
    };
    for (size_t row = 0; row < COUNT_OF(entities); row++) {
        text = jinja_replace(run, text, text_of(entities[row][0]), text_of(entities[row][1]), -1);
    }
    return text;
}
