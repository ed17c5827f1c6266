/* A Jinja interpreter with the settings that `transformers` gives jinja2: an immutable sandbox,
 * trim_blocks, lstrip_blocks and loop controls. This is the folder's only public header.
 *
 *   source -> lexer -> parser -> check -> tree       once
 *   tree + JSON -> execute, evaluate -> text         for each render, in an arena of its own
 *
 * A compiled template never changes, so any number of threads may render it at once. Every error
 * names the template's line, and a limit (see run.h) by its name and size. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/base/json.h"

struct jinja;

/* `source` is UTF-8, and is copied. */
MUST_CHECK struct jinja *jinja_compile(const char *source, size_t length, struct error *error);
void jinja_destroy(struct jinja *jinja);

/* Appends to `output`, which may hold part of the text after a failure. The members of two objects
 * are the template's variables; those of `variables` hide those of `defaults`. Either may be NULL.
 */
MUST_CHECK bool jinja_render(const struct jinja *jinja, const cJSON *defaults,
                             const cJSON *variables, struct buffer *output, struct error *error);
