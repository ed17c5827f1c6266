#include "server/text/jinja/format.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

enum {
    CONVERSION_STEPS = 16
};

static void write_repr(struct run *run, struct store *out, struct value value);

/* The fewest digits that read back as `real`, and the power of ten of the first. */
static struct text shortest_digits(struct run *run, double real, char scratch[32], int *exponent) {
    int count = fpclassify(real) == FP_SUBNORMAL ? 1 : DBL_DIG;
    do {
        jinja_spend(run, CONVERSION_STEPS);
        snprintf(scratch, 32, "%#.*e", count - 1, real);
    } while (strtod(scratch, NULL) != real && ++count <= DBL_DECIMAL_DIG);
    char *end = strchrnul(scratch, 'e');
    *exponent = strtol(end + 1, NULL, 10);
    scratch[1] = scratch[0]; /* over the point */
    while (end > scratch + 2 && end[-1] == '0') {
        end--;
    }
    return (struct text){scratch + 1, end - (scratch + 1)};
}

static void write_float(struct run *run, struct store *out, double real) {
    jinja_write(run, out, text_of(signbit(real) && !isnan(real) ? "-" : ""));
    if (!isfinite(real)) {
        jinja_write(run, out, text_of(isnan(real) ? "nan" : "inf"));
        return;
    }
    char scratch[32];
    int exponent;
    struct text digits = shortest_digits(run, fabs(real), scratch, &exponent);
    int count = digits.length;
    if (exponent < -4 || exponent >= 16) {
        jinja_printf(run, out, "%c%s%.*se%+03d", digits.data[0], count > 1 ? "." : "", count - 1,
                     digits.data + 1, exponent);
    } else if (exponent < 0) {
        jinja_printf(run, out, "0.%.*s%.*s", -exponent - 1, "000", count, digits.data);
    } else if (count <= exponent + 1) {
        jinja_write(run, out, digits);
        jinja_write_repeated(run, out, text_of("0"), exponent + 1 - count);
        jinja_write(run, out, text_of(".0"));
    } else {
        jinja_printf(run, out, "%.*s.%.*s", exponent + 1, digits.data, count - exponent - 1,
                     digits.data + exponent + 1);
    }
}

static bool is_printable(int32_t code_point) {
    utf8proc_category_t category = utf8proc_category(code_point);
    return code_point == ' ' ||
           (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void write_escape(struct run *run, struct store *out, int32_t code_point) {
    static const char *const short_escapes[0x80] = {
        ['\t'] = "\\t", ['\n'] = "\\n", ['\r'] = "\\r", ['\''] = "\\'", ['\\'] = "\\\\",
    };
    if (code_point >= 0 && code_point < 0x80 && short_escapes[code_point]) {
        jinja_write(run, out, text_of(short_escapes[code_point]));
    } else if (code_point <= 0xff) {
        jinja_printf(run, out, "\\x%02x", code_point);
    } else {
        jinja_printf(run, out, code_point <= 0xffff ? "\\u%04x" : "\\U%08x", code_point);
    }
}

static void write_quoted(struct run *run, struct store *out, struct text text) {
    jinja_spend(run, text.length / 8);
    bool doubled = memchr(text.data, '\'', text.length) && !memchr(text.data, '"', text.length);
    char quote = doubled ? '"' : '\'';
    jinja_append(run, out, &quote, 1);
    size_t copied = 0;
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        int32_t code_point = jinja_next_code_point(text, &end);
        if (code_point == quote || code_point == '\\' || !is_printable(code_point)) {
            jinja_write(run, out, text_between(text, copied, start));
            write_escape(run, out, code_point);
            copied = end;
        }
    }
    jinja_write(run, out, text_from(text, copied));
    jinja_append(run, out, &quote, 1);
}

static void write_array(struct run *run, struct store *out, struct value array) {
    bool tuple = array.kind == VALUE_TUPLE;
    jinja_write(run, out, text_of(tuple ? "(" : "["));
    for (size_t index = 0; index < array.list.count; index++) {
        jinja_write(run, out, text_of(index > 0 ? ", " : ""));
        write_repr(run, out, array.list.items[index]);
    }
    jinja_write(run, out, text_of(tuple && array.list.count == 1 ? "," : ""));
    jinja_write(run, out, text_of(tuple ? ")" : "]"));
}

static void write_dict(struct run *run, struct store *out, struct value value) {
    jinja_write(run, out, text_of(value.kind == VALUE_DICT ? "{" : "<Namespace {"));
    for (size_t index = 0; index < value.dict->count; index++) {
        jinja_write(run, out, text_of(index > 0 ? ", " : ""));
        write_repr(run, out, value.dict->entries[index].key);
        jinja_write(run, out, text_of(": "));
        write_repr(run, out, value.dict->entries[index].value);
    }
    jinja_write(run, out, text_of(value.kind == VALUE_DICT ? "}" : "}>"));
}

static void write_repr(struct run *run, struct store *out, struct value value) {
    jinja_enter(run);
    switch (value.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        jinja_write(run, out, text_of(value.kind == VALUE_NONE ? "None" : "Undefined"));
        break;
    case VALUE_BOOLEAN:
        jinja_write(run, out, text_of(value.integer ? "True" : "False"));
        break;
    case VALUE_INTEGER:
        jinja_printf(run, out, "%" PRId64, value.integer);
        break;
    case VALUE_FLOAT:
        write_float(run, out, value.real);
        break;
    case VALUE_LONG_INTEGER:
        jinja_write(run, out, value.text);
        break;
    case VALUE_STRING:
        jinja_write(run, out, text_of(value.markup ? "Markup(" : ""));
        write_quoted(run, out, value.text);
        jinja_write(run, out, text_of(value.markup ? ")" : ""));
        break;
    case VALUE_LIST:
    case VALUE_TUPLE:
        write_array(run, out, value);
        break;
    case VALUE_DICT:
    case VALUE_NAMESPACE:
        write_dict(run, out, value);
        break;
    default: /* Python would print an address */
        jinja_printf(run, out, "<%s>", jinja_type_name(value));
    }
    jinja_leave(run);
}

struct text jinja_repr(struct run *run, struct value value) {
    struct store out = {0};
    write_repr(run, &out, value);
    return text_stored(&out);
}

struct text jinja_str(struct run *run, struct value value) {
    if (value.kind == VALUE_STRING) {
        return value.text;
    }
    return value.kind == VALUE_UNDEFINED ? text_of("") : jinja_repr(run, value);
}
