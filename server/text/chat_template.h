/* A model's chat template, rendered as `transformers` renders it. A template never changes once it
 * is loaded, so any number of threads may render it at once. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/base/json.h"

struct chat_template;

/* Loads the template of the tokenizer in `directory` (chat_template.jinja, else the one in
 * tokenizer_config.json), with its special tokens such as `bos_token`. `override`, unless NULL, is
 * the path or the text of a template to use instead. A model with none gives true and NULL. */
MUST_CHECK bool chat_template_load(const char *directory, const char *override,
                                   struct chat_template **loaded, struct error *error);
void chat_template_destroy(struct chat_template *chat_template);

/* The text of the template for requests without tools. */
const char *chat_template_source(const struct chat_template *chat_template);

/* Appends the prompt. Each member of the object `variables` is a variable of the template:
 * `messages`, `add_generation_prompt`, `tools` and whatever else. Steps, depth and memory are
 * bounded, and output by the buffer. A template's own exception fails with its message. */
MUST_CHECK bool chat_template_render(const struct chat_template *chat_template,
                                     const cJSON *variables, struct buffer *prompt,
                                     struct error *error);
