/* The `%` operator and str.format: fields by position or name, with alignment, sign, zeros, width,
 * precision and the conversions s, r, d, i, x, X, o, e, f and g. Any other field is refused. */
#include "server/text/jinja/format.h"

#include <inttypes.h>
#include <math.h>

struct field {
    char fill;
    char align; /* '<', '>', '^', '=' (between the sign and the digits), or 0 */
    char sign;  /* '+', ' ' or 0 */
    char conversion;
    int64_t width;
    int64_t precision; /* negative if not given */
};

/* Takes the first byte of `*rest` if it is one of `choices`; else gives 0. */
static char take_one_of(struct text *rest, const char *choices) {
    if (rest->length == 0 || rest->data[0] == '\0' || !strchr(choices, rest->data[0])) {
        return '\0';
    }
    *rest = text_from(*rest, 1);
    return rest->data[-1];
}

/* Takes what comes before `mark`, and the mark if it is there. */
static struct text take_until(struct text *rest, char mark, bool *found) {
    const char *end = memchr(rest->data, mark, rest->length);
    *found = end != NULL;
    struct text taken = text_between(*rest, 0, end ? (size_t)(end - rest->data) : rest->length);
    *rest = text_from(*rest, taken.length + *found);
    return taken;
}

static int64_t take_count(struct text *rest) {
    int64_t count = 0;
    for (char digit; (digit = take_one_of(rest, "0123456789"));) {
        count = min_i64(10 * count + digit - '0', INT32_MAX);
    }
    return count;
}

static void take_size_and_conversion(struct text *rest, struct field *field) {
    field->width = take_count(rest);
    field->precision = take_one_of(rest, ".") ? take_count(rest) : -1;
    field->conversion = take_one_of(rest, "srdixXoefg");
}

static struct text convert_number(struct run *run, const struct field *field, struct value value) {
    struct store out = {0};
    double real = jinja_as_real(run, value);
    int precision = field->precision < 0 ? 6 : min_i64(field->precision, 1000);
    uint64_t bits = value.integer;
    uint64_t magnitude = real < 0 ? -bits : bits;
    char conversion = field->conversion;
    if (strchr("efg", conversion)) {
        const char *format = conversion == 'e' ? "%.*e" : conversion == 'f' ? "%.*f" : "%.*g";
        jinja_printf(run, &out, format, precision, fabs(real));
    } else if (value.kind == VALUE_FLOAT) {
        jinja_printf(run, &out, "%.0f", trunc(fabs(real)));
    } else if (conversion == 'x' || conversion == 'X') {
        jinja_printf(run, &out, conversion == 'x' ? "%" PRIx64 : "%" PRIX64, magnitude);
    } else {
        jinja_printf(run, &out, conversion == 'o' ? "%" PRIo64 : "%" PRIu64, magnitude);
    }
    return text_stored(&out);
}

static void write_field(struct run *run, struct store *out, const struct field *field,
                        struct value value) {
    struct text sign = text_of("");
    struct text body;
    if (field->conversion == 's' || field->conversion == 'r') {
        body = field->conversion == 's' ? jinja_str(run, value) : jinja_repr(run, value);
        if (field->precision >= 0) {
            body.length = jinja_offset_of(run, body, field->precision);
        }
    } else {
        body = convert_number(run, field, value);
        sign = jinja_as_real(run, value) < 0 ? text_of("-")
                                             : (struct text){&field->sign, field->sign != 0};
    }
    int64_t padding = field->width - (int64_t)sign.length - jinja_count_code_points(run, body);
    int64_t before = field->align == '>' ? padding : field->align == '^' ? padding / 2 : 0;
    int64_t inside = field->align == '=' ? padding : 0;
    struct text fill = {&field->fill, 1};
    jinja_write_repeated(run, out, fill, before);
    jinja_write(run, out, sign);
    jinja_write_repeated(run, out, fill, inside);
    jinja_write(run, out, body);
    jinja_write_repeated(run, out, fill, padding - before - inside);
}

static struct value by_position(struct run *run, struct list values, size_t index) {
    if (index >= values.count) {
        jinja_fail(run, "the format has more fields than values");
    }
    return values.items[index];
}

static struct value by_name(struct run *run, const struct dict *values, struct text name) {
    const struct value *found = values ? jinja_dict_find(run, values, value_string(name)) : NULL;
    if (!found) {
        jinja_fail(run, "the format has no value for '%.*s'", TEXT_ARGUMENTS(name));
    }
    return *found;
}

static struct field take_percent_field(struct run *run, struct text *rest) {
    struct field field = {.fill = ' ', .align = '>'};
    bool zeros = false;
    for (char flag; (flag = take_one_of(rest, "-+ 0"));) {
        if (flag == '-') {
            field.align = '<';
        } else if (flag == '0') {
            zeros = true;
        } else {
            field.sign = flag;
        }
    }
    take_size_and_conversion(rest, &field);
    if (!field.conversion) {
        jinja_fail(run, "unsupported conversion after %% in a format");
    }
    if (zeros && field.align == '>' && !strchr("sr", field.conversion)) {
        field.fill = '0';
        field.align = '=';
    }
    return field;
}

struct text jinja_format_percent(struct run *run, struct text format, struct value operand) {
    jinja_spend_bytes(run, format.length);
    struct list values = operand.kind == VALUE_TUPLE ? operand.list : (struct list){&operand, 1};
    const struct dict *named = operand.kind == VALUE_DICT ? operand.dict : NULL;
    struct store out = {0};
    size_t used = 0;
    for (bool found; jinja_write(run, &out, take_until(&format, '%', &found)), found;) {
        jinja_spend(run, 1);
        if (take_one_of(&format, "%")) {
            jinja_write(run, &out, text_of("%"));
            continue;
        }
        struct value value = take_one_of(&format, "(")
                                 ? by_name(run, named, take_until(&format, ')', &found))
                                 : by_position(run, values, used++);
        struct field field = take_percent_field(run, &format);
        write_field(run, &out, &field, value);
    }
    if (used < values.count && !named) {
        jinja_fail(run, "the format has fewer fields than values");
    }
    return text_stored(&out);
}

/* `specification` is what follows the colon. */
static struct field brace_field(struct run *run, struct text specification, struct value value) {
    struct field field = {.fill = ' '};
    struct text rest = specification;
    if (rest.length >= 2 && rest.data[1] != '\0' && strchr("<>^=", rest.data[1])) {
        field.fill = rest.data[0];
        rest = text_from(rest, 1);
    }
    field.align = take_one_of(&rest, "<>^=");
    field.sign = take_one_of(&rest, "+ ");
    bool zeros = take_one_of(&rest, "0");
    take_size_and_conversion(&rest, &field);
    bool bare_float = !field.conversion && value.kind == VALUE_FLOAT;
    if (rest.length > 0 || (bare_float && (field.precision >= 0 || field.sign || zeros))) {
        jinja_fail(run, "unsupported format '%.*s'", TEXT_ARGUMENTS(specification));
    }
    if (zeros) {
        field.fill = '0';
    }
    if (!field.align) {
        field.align = !value_is_number(value) ? '<' : zeros ? '=' : '>';
    }
    if (!field.conversion) {
        field.conversion = value.kind == VALUE_INTEGER ? 'd' : 's';
    }
    return field;
}

struct brace_values {
    struct list positional;
    const struct dict *keywords;
    size_t used;
};

/* `inside` is name!conversion:specification, and each part may be missing. */
static void write_braces(struct run *run, struct store *out, struct text inside,
                         struct brace_values *values) {
    bool found;
    struct text conversion = take_until(&inside, ':', &found);
    struct text name = take_until(&conversion, '!', &found);
    struct text after_digits = name;
    size_t index = name.length > 0 ? (size_t)take_count(&after_digits) : values->used++;
    struct value value = after_digits.length > 0 ? by_name(run, values->keywords, name)
                                                 : by_position(run, values->positional, index);
    if (found && !text_is(conversion, "r") && !text_is(conversion, "s")) {
        jinja_fail(run, "unsupported conversion after ! in a format");
    }
    if (found) {
        value = value_string((text_is(conversion, "r") ? jinja_repr : jinja_str)(run, value));
    }
    struct field field = brace_field(run, inside, value);
    write_field(run, out, &field, value);
}

struct text jinja_format_braces(struct run *run, struct text format, struct list positional,
                                const struct dict *keywords) {
    jinja_spend(run, format.length / 4);
    struct brace_values values = {positional, keywords, 0};
    struct store out = {0};
    while (format.length > 0) {
        const char *start = format.data;
        char brace = take_one_of(&format, "{}");
        if (!brace) {
            format = text_from(format, 1);
        }
        if (!brace || take_one_of(&format, brace == '{' ? "{" : "}")) {
            jinja_append(run, &out, start, 1);
            continue;
        }
        bool closed;
        struct text inside = take_until(&format, '}', &closed);
        if (brace == '}' || !closed) {
            jinja_fail(run, "a single '%c' in a format", brace);
        }
        write_braces(run, &out, inside, &values);
    }
    return text_stored(&out);
}
