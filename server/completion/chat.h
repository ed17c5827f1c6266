#pragma once

#include "server/completion/refusal.h"
#include "server/text/chat_template.h"

/* Checks a chat request's `messages` and `chat_template_kwargs`, moves them out of `body`, and
 * appends what the template makes of them. Any thread may call. */
MUST_CHECK bool chat_render(const struct chat_template *chat_template, cJSON *body,
                            bool add_generation_prompt, struct buffer *text,
                            struct refusal *refusal);
