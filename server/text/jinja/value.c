#include "server/text/jinja/value.h"

#include "engine/base/json.h"

static struct value from_number(const cJSON *json) {
    int64_t integer;
    bool spelled_as_float = json->valuestring && strpbrk(json->valuestring, ".eE");
    if (!spelled_as_float && json_to_int64(json, &integer)) {
        return value_integer(integer);
    }
    if (!spelled_as_float && json->valuestring) {
        return (struct value){.kind = VALUE_LONG_INTEGER, .text = text_of(json->valuestring)};
    }
    return value_float(json->valuedouble);
}

static struct value from_array(struct run *run, const cJSON *json) {
    struct value *items = jinja_allocate(run, cJSON_GetArraySize(json) * sizeof *items);
    size_t count = 0;
    for (const cJSON *child = json->child; child; child = child->next) {
        items[count++] = jinja_from_json(run, child);
    }
    return value_list(VALUE_LIST, (struct list){items, count});
}

static struct value from_object(struct run *run, const cJSON *json) {
    struct value object = jinja_dict(run);
    for (const cJSON *child = json->child; child; child = child->next) {
        jinja_dict_set(run, object.dict, value_string(text_of(child->string)),
                       jinja_from_json(run, child));
    }
    return object;
}

struct value jinja_from_json(struct run *run, const cJSON *json) {
    if (cJSON_IsString(json)) {
        return value_string(text_of(json->valuestring));
    }
    if (cJSON_IsNumber(json)) {
        return from_number(json);
    }
    if (!cJSON_IsArray(json) && !cJSON_IsObject(json)) {
        return cJSON_IsBool(json) ? value_boolean(cJSON_IsTrue(json)) : value_none();
    }
    jinja_enter(run);
    struct value value = cJSON_IsArray(json) ? from_array(run, json) : from_object(run, json);
    jinja_leave(run);
    return value;
}

struct value jinja_pair(struct run *run, struct value first, struct value second) {
    struct value *items = jinja_allocate(run, 2 * sizeof *items);
    items[0] = first;
    items[1] = second;
    return value_list(VALUE_TUPLE, (struct list){items, 2});
}

struct value jinja_generator(struct run *run, struct list items) {
    struct list *unread = jinja_allocate(run, sizeof *unread);
    *unread = items;
    return (struct value){.kind = VALUE_GENERATOR, .unread = unread};
}

const char *jinja_type_name(struct value value) {
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",
        [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "None",
        [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer",
        [VALUE_FLOAT] = "a float",
        [VALUE_LONG_INTEGER] = "an integer past the limit of 64 bits",
        [VALUE_STRING] = "a string",
        [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",
        [VALUE_GENERATOR] = "a generator",
        [VALUE_DICT] = "a dict",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",
        [VALUE_MACRO] = "a macro",
        [VALUE_FUNCTION] = "a function",
    };
    return names[value.kind];
}

void jinja_require_defined(struct run *run, struct value value) {
    if (value.kind == VALUE_UNDEFINED) {
        jinja_fail(run, "'%.*s' %s", TEXT_ARGUMENTS(value.text), value.complaint);
    }
}

void jinja_fail_type(struct run *run, struct value value, const char *expected) {
    jinja_require_defined(run, value);
    jinja_fail(run, "expected %s, got %s", expected, jinja_type_name(value));
}

int64_t jinja_as_integer(struct run *run, struct value value) {
    if (!value_is_whole(value)) {
        jinja_fail_type(run, value, "an integer");
    }
    return value.integer;
}

int64_t jinja_integer_or(struct run *run, struct value value, int64_t fallback) {
    return value_is_given(value) ? jinja_as_integer(run, value) : fallback;
}

double jinja_as_real(struct run *run, struct value value) {
    if (!value_is_number(value)) {
        jinja_fail_type(run, value, "a number");
    }
    return value.kind == VALUE_FLOAT ? value.real : (double)value.integer;
}

struct text jinja_as_text(struct run *run, struct value value) {
    if (value.kind != VALUE_STRING) {
        jinja_fail_type(run, value, "a string");
    }
    return value.text;
}

bool jinja_is_true(struct value value) {
    switch (value.kind) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return false;
    case VALUE_BOOLEAN:
    case VALUE_INTEGER:
        return value.integer != 0;
    case VALUE_FLOAT:
        return value.real != 0;
    case VALUE_STRING:
        return value.text.length > 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
        return value.list.count > 0;
    case VALUE_DICT:
        return value.dict->count > 0;
    default:
        return true;
    }
}

/* The index of the first items that differ, or the length of the shorter list. */
static size_t first_difference(struct run *run, struct list left, struct list right) {
    jinja_enter(run);
    size_t index = 0;
    while (index < left.count && index < right.count &&
           jinja_equal(run, left.items[index], right.items[index])) {
        index++;
    }
    jinja_leave(run);
    return index;
}

static bool dicts_equal(struct run *run, const struct dict *left, const struct dict *right) {
    jinja_enter(run);
    bool equal = left->count == right->count;
    for (size_t index = 0; equal && index < left->count; index++) {
        const struct value *other = jinja_dict_find(run, right, left->entries[index].key);
        equal = other && jinja_equal(run, left->entries[index].value, *other);
    }
    jinja_leave(run);
    return equal;
}

static double order_texts(struct run *run, struct text left, struct text right) {
    size_t shared = min_i64(left.length, right.length);
    jinja_spend(run, shared / JINJA_BYTES_PER_STEP);
    int order = memcmp(left.data, right.data, shared);
    return order != 0 ? order : (double)left.length - (double)right.length;
}

static double order_numbers(struct run *run, struct value left, struct value right) {
    if (value_is_whole(left) && value_is_whole(right)) {
        return (left.integer > right.integer) - (left.integer < right.integer);
    }
    double a = jinja_as_real(run, left);
    double b = jinja_as_real(run, right);
    return a == b ? 0 : a - b;
}

bool jinja_equal(struct run *run, struct value left, struct value right) {
    jinja_spend(run, 1);
    if (value_is_number(left) && value_is_number(right)) {
        return order_numbers(run, left, right) == 0;
    }
    if (left.kind != right.kind) {
        return false;
    }
    switch (left.kind) {
    case VALUE_STRING:
    case VALUE_LONG_INTEGER:
        return left.text.length == right.text.length &&
               order_texts(run, left.text, right.text) == 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
        return left.list.count == right.list.count &&
               first_difference(run, left.list, right.list) == left.list.count;
    case VALUE_DICT:
        return left.dict == right.dict || dicts_equal(run, left.dict, right.dict);
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return true;
    default:
        return left.dict == right.dict; /* by identity: each of the rest is one pointer */
    }
}

static double order_lists(struct run *run, struct list left, struct list right) {
    size_t index = first_difference(run, left, right);
    if (index >= left.count || index >= right.count) {
        return (double)left.count - (double)right.count;
    }
    jinja_enter(run);
    double order = jinja_order(run, left.items[index], right.items[index]);
    jinja_leave(run);
    return order;
}

double jinja_order(struct run *run, struct value left, struct value right) {
    jinja_spend(run, 1);
    if (value_is_number(left) && value_is_number(right)) {
        return order_numbers(run, left, right);
    }
    if (left.kind == right.kind && left.kind == VALUE_STRING) {
        return order_texts(run, left.text, right.text);
    }
    if (left.kind == right.kind && value_is_array(left)) {
        return order_lists(run, left.list, right.list);
    }
    jinja_require_defined(run, left);
    jinja_require_defined(run, right);
    jinja_fail(run, "cannot compare %s with %s", jinja_type_name(left), jinja_type_name(right));
}

int64_t jinja_length(struct run *run, struct value value) {
    switch (value.kind) {
    case VALUE_UNDEFINED:
        return 0;
    case VALUE_STRING:
        return jinja_count_code_points(run, value.text);
    case VALUE_LIST:
    case VALUE_TUPLE:
        return value.list.count;
    case VALUE_DICT:
        return value.dict->count;
    default:
        jinja_fail_type(run, value, "something with a length");
    }
}

struct list jinja_iterate(struct run *run, struct value value) {
    struct store items = {0};
    switch (value.kind) {
    case VALUE_LIST:
    case VALUE_TUPLE:
        return value.list;
    case VALUE_GENERATOR: {
        struct list unread = *value.unread;
        value.unread->count = 0;
        return unread;
    }
    case VALUE_STRING:
        for (size_t start = 0, end = 0; start < value.text.length; start = end) {
            jinja_next_code_point(value.text, &end);
            jinja_push(run, &items, value_string(text_between(value.text, start, end)));
        }
        break;
    case VALUE_DICT:
        for (size_t index = 0; index < value.dict->count; index++) {
            jinja_push(run, &items, value.dict->entries[index].key);
        }
        break;
    case VALUE_UNDEFINED:
        break;
    default:
        jinja_fail_type(run, value, "something to iterate over");
    }
    return list_stored(&items);
}
