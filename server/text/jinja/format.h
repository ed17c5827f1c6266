/* Values as text, to the byte as Python writes them. */
#pragma once

#include "server/text/jinja/value.h"

/* The options of json.dumps. */
struct json_style {
    const struct text *indent; /* NULL for one line */
    struct text item_separator;
    struct text key_separator;
    bool sort_keys;
    bool ensure_ascii;
};

/* repr.c: str(value), which is empty for an undefined one, and repr(value). */
struct text jinja_str(struct run *run, struct value value);
struct text jinja_repr(struct run *run, struct value value);

/* tojson.c */
struct text jinja_to_json(struct run *run, struct value value, const struct json_style *style);

/* interpolate.c: `format % operand`, and format.format(*positional, **keywords). */
struct text jinja_format_percent(struct run *run, struct text format, struct value operand);
struct text jinja_format_braces(struct run *run, struct text format, struct list positional,
                                const struct dict *keywords);
