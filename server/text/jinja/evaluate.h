/* The tree walker. As in Jinja, an `if` shares the scope around it, while each turn of a loop, each
 * macro call and each block has its own, and what is set there does not leak out. */
#pragma once

#include "engine/base/buffer.h"
#include "server/text/jinja/tree.h"

struct scope {
    struct dict variables;
    const struct scope *parent;
};

/* Where names are set and text goes. */
struct frame {
    struct run *run;
    struct scope *scope;
    struct buffer *output;
    struct store *capture; /* takes the text instead, unless it is NULL */
};

struct macro {
    const struct node *definition;
    const struct scope *scope; /* the one that it was defined in */
};

/* How a chain of statements ended. */
enum flow {
    FLOW_NEXT,
    FLOW_BREAK,
    FLOW_CONTINUE,
};

/* evaluate.c */
struct value jinja_evaluate(const struct frame *frame, const struct node *node);

/* execute.c */
struct scope *jinja_scope(struct run *run, const struct scope *parent);
void jinja_assign(const struct frame *frame, const struct node *target, struct value value);
enum flow jinja_execute(const struct frame *frame, const struct node *body);

/* The text that `body` writes in `scope`. */
struct value jinja_capture(struct run *run, struct scope *scope, const struct node *body);

/* loop.c */
enum flow jinja_run_loop(const struct frame *frame, const struct node *node);

/* `loop.name`; absent if there is none. */
struct value jinja_loop_attribute(struct loop *loop, struct text name);

/* `loop(items)`, in a recursive loop. */
struct value jinja_call_loop(const struct loop *loop, const struct arguments *arguments);

/* macro.c */
struct value jinja_call_macro(struct run *run, const struct macro *macro,
                              const struct arguments *arguments);
