/* Python's json.dumps, whose spacing and escapes the models were trained on. */
#include "server/text/jinja/format.h"

#include <math.h>

struct writer {
    struct run *run;
    const struct json_style *style;
    struct store out;
    int level;
};

static void write_value(struct writer *writer, struct value value);

static void put(struct writer *writer, const char *text) {
    jinja_write(writer->run, &writer->out, text_of(text));
}

static void write_escape(struct writer *writer, int32_t code_point) {
    static const char *const short_escapes[0x80] = {
        ['\b'] = "\\b", ['\f'] = "\\f", ['\n'] = "\\n",  ['\r'] = "\\r",
        ['\t'] = "\\t", ['"'] = "\\\"", ['\\'] = "\\\\",
    };
    if (code_point >= 0 && code_point < 0x80 && short_escapes[code_point]) {
        put(writer, short_escapes[code_point]);
    } else if (code_point <= 0xffff) {
        jinja_printf(writer->run, &writer->out, "\\u%04x", code_point);
    } else {
        int32_t bits = code_point - 0x10000;
        jinja_printf(writer->run, &writer->out, "\\u%04x\\u%04x", 0xd800 + (bits >> 10),
                     0xdc00 + (bits & 0x3ff));
    }
}

static void write_string(struct writer *writer, struct text text) {
    jinja_spend_bytes(writer->run, text.length);
    put(writer, "\"");
    size_t copied = 0;
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        int32_t code_point = jinja_next_code_point(text, &end);
        if (code_point < ' ' || code_point == '"' || code_point == '\\' ||
            (code_point > '~' && writer->style->ensure_ascii)) {
            jinja_write(writer->run, &writer->out, text_between(text, copied, start));
            write_escape(writer, code_point);
            copied = end;
        }
    }
    jinja_write(writer->run, &writer->out, text_from(text, copied));
    put(writer, "\"");
}

static struct text scalar_text(struct run *run, struct value value) {
    if (value.kind == VALUE_NONE) {
        return text_of("null");
    }
    if (value.kind == VALUE_BOOLEAN) {
        return text_of(value.integer ? "true" : "false");
    }
    if (value.kind == VALUE_FLOAT && isnan(value.real)) {
        return text_of("NaN");
    }
    if (value.kind == VALUE_FLOAT && isinf(value.real)) {
        return text_of(value.real > 0 ? "Infinity" : "-Infinity");
    }
    if (!value_is_number(value) && value.kind != VALUE_LONG_INTEGER) {
        jinja_fail_type(run, value, "something that JSON can hold");
    }
    return jinja_repr(run, value);
}

static void start_line(struct writer *writer) {
    if (writer->style->indent) {
        put(writer, "\n");
        jinja_write_repeated(writer->run, &writer->out, *writer->style->indent, writer->level);
    }
}

static void write_member(struct writer *writer, struct value pair) {
    struct value key = pair.list.items[0];
    write_string(writer, key.kind == VALUE_STRING ? key.text : scalar_text(writer->run, key));
    jinja_write(writer->run, &writer->out, writer->style->key_separator);
    write_value(writer, pair.list.items[1]);
}

static void write_items(struct writer *writer, struct list items,
                        void (*write_item)(struct writer *, struct value)) {
    writer->level++;
    for (size_t index = 0; index < items.count; index++) {
        if (index > 0) {
            jinja_write(writer->run, &writer->out, writer->style->item_separator);
        }
        start_line(writer);
        write_item(writer, items.items[index]);
    }
    writer->level--;
    if (items.count > 0) {
        start_line(writer);
    }
}

static void write_value(struct writer *writer, struct value value) {
    struct run *run = writer->run;
    jinja_enter(run);
    if (value.kind == VALUE_STRING) {
        write_string(writer, value.text);
    } else if (value_is_array(value)) {
        put(writer, "[");
        write_items(writer, value.list, write_value);
        put(writer, "]");
    } else if (value.kind == VALUE_DICT) {
        struct list pairs = jinja_dict_items(run, value.dict);
        if (writer->style->sort_keys) {
            pairs = jinja_sort(run, pairs, jinja_iterate(run, value), false);
        }
        put(writer, "{");
        write_items(writer, pairs, write_member);
        put(writer, "}");
    } else {
        jinja_write(run, &writer->out, scalar_text(run, value));
    }
    jinja_leave(run);
}

struct text jinja_to_json(struct run *run, struct value value, const struct json_style *style) {
    struct writer writer = {.run = run, .style = style};
    write_value(&writer, value);
    return text_stored(&writer.out);
}
