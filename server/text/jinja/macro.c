/* Calls of macros: arguments by position and by name, defaults, `varargs`, `kwargs` and `caller`.
 */
#include "server/text/jinja/evaluate.h"

static void define(const struct frame *frame, struct text name, struct value value) {
    jinja_dict_set(frame->run, &frame->scope->variables, value_string(name), value);
}

/* Gives each parameter its argument, or leaves it absent, and returns the positions left over. */
static struct list bind_positions(const struct frame *frame, const struct node *definition,
                                  struct list positional) {
    for (const struct node *parameter = definition->items; parameter; parameter = parameter->next) {
        if (positional.count == 0) {
            define(frame, parameter->name, (struct value){.kind = VALUE_ABSENT});
        } else {
            define(frame, parameter->name, *positional.items++);
            positional.count--;
        }
    }
    return positional;
}

/* Fills absent parameters, and returns a dict of the keywords left over. */
static struct value bind_keywords(const struct frame *frame, const struct dict *keywords) {
    struct value extra = jinja_dict(frame->run);
    for (size_t index = 0; index < keywords->count; index++) {
        const struct entry *keyword = &keywords->entries[index];
        struct value *slot = jinja_dict_find(frame->run, &frame->scope->variables, keyword->key);
        if (slot && slot->kind == VALUE_ABSENT) {
            *slot = keyword->value;
        } else {
            jinja_dict_set(frame->run, extra.dict, keyword->key, keyword->value);
        }
    }
    return extra;
}

/* A default may read the other parameters, so all are made undefined before any is evaluated. */
static void bind_defaults(const struct frame *frame, const struct node *definition) {
    static const char not_passed[] = "is undefined: it was not passed to the macro";
    struct dict *variables = &frame->scope->variables;
    for (size_t index = 0; index < variables->count; index++) {
        struct entry *entry = &variables->entries[index];
        if (entry->value.kind == VALUE_ABSENT) {
            entry->value = value_undefined(entry->key.text, not_passed);
        }
    }
    for (const struct node *parameter = definition->items; parameter; parameter = parameter->next) {
        const struct value *bound =
            jinja_dict_find(frame->run, variables, value_string(parameter->name));
        if (parameter->right && bound->kind == VALUE_UNDEFINED && bound->complaint == not_passed &&
            bound->text.data == parameter->name.data) {
            define(frame, parameter->name, jinja_evaluate(frame, parameter->right));
        }
    }
}

struct value jinja_call_macro(struct run *run, const struct macro *macro,
                              const struct arguments *arguments) {
    const struct node *definition = macro->definition;
    struct frame frame = {.run = run, .scope = jinja_scope(run, macro->scope)};
    if (definition->special_names & SPECIAL_CALLER) {
        define(&frame, text_of("caller"), (struct value){.kind = VALUE_ABSENT});
    }
    struct list varargs = bind_positions(&frame, definition, arguments->positional);
    struct value kwargs = bind_keywords(&frame, &arguments->keywords);
    if (definition->special_names & SPECIAL_VARARGS) {
        define(&frame, text_of("varargs"), value_list(VALUE_TUPLE, varargs));
    } else if (varargs.count > 0) {
        jinja_fail(run, "too many arguments for the macro '%.*s'",
                   TEXT_ARGUMENTS(definition->name));
    }
    if (definition->special_names & SPECIAL_KWARGS) {
        define(&frame, text_of("kwargs"), kwargs);
    } else if (kwargs.dict->count > 0) {
        jinja_fail(run, "unexpected argument '%.*s' for the macro '%.*s'",
                   TEXT_ARGUMENTS(kwargs.dict->entries[0].key.text),
                   TEXT_ARGUMENTS(definition->name));
    }
    bind_defaults(&frame, definition);
    return jinja_capture(run, frame.scope, definition->body);
}
