#include "server/completion/chat.h"

#include <string.h>

/* Takes `value`, which may be NULL for want of memory. */
static bool set_member(cJSON *object, const char *name, cJSON *value, struct error *error) {
    cJSON_DeleteItemFromObjectCaseSensitive(object, name);
    if (!cJSON_AddItemToObject(object, name, value)) {
        cJSON_Delete(value);
        return FAIL_MEMORY(error);
    }
    return true;
}

static bool join_parts(const cJSON *parts, struct buffer *text, struct error *error) {
    for (const cJSON *part = parts->child; part; part = part->next) {
        const char *type = json_get_string(part, "type");
        if (type && strcmp(type, "text") != 0) {
            return FAIL(error, "content of type '%.40s' is not supported; send text", type);
        }
        const char *piece =
            cJSON_IsString(part) ? part->valuestring : json_get_string(part, "text");
        if (!piece) {
            return FAIL(error,
                        "expected parts of the form {\"type\": \"text\", \"text\": \"...\"}");
        }
        buffer_append_text(text, part == parts->child ? "" : "\n");
        buffer_append_text(text, piece);
    }
    return !text->failed || FAIL_MEMORY(error);
}

/* Leaves the message with a content that is a string, which is what templates expect. */
static bool flatten_message(cJSON *message, struct error *error) {
    const char *role = json_get_string(message, "role");
    const cJSON *content = json_get(message, "content");
    if (!role || !*role) {
        return FAIL(error, "expected an object with a role, such as \"user\"");
    }
    if (cJSON_IsString(content)) {
        return true;
    }
    if (content ? !cJSON_IsArray(content) : strcmp(role, "assistant") != 0) {
        return FAIL(error, "expected content that is a string or a list of text parts");
    }
    struct buffer text = buffer_make(SIZE_MAX); /* no longer than the parts that it joins */
    bool ok = (!content || join_parts(content, &text, error)) &&
              set_member(message, "content", cJSON_CreateString(buffer_text(&text)), error);
    buffer_free(&text);
    return ok;
}

static bool flatten_messages(const cJSON *messages, struct refusal *refusal) {
    if (!cJSON_IsArray(messages) || !messages->child) {
        return REFUSE(refusal, "messages", "messages: expected a list of one or more messages");
    }
    int index = 0;
    for (cJSON *message = messages->child; message; message = message->next, index++) {
        if (!flatten_message(message, &refusal->error)) {
            refusal->field = "messages";
            return FAIL_CONTEXT(&refusal->error, "messages[%d]", index);
        }
    }
    return true;
}

static bool fill_variables(cJSON *variables, cJSON *body, bool add_generation_prompt,
                           struct error *error) {
    cJSON *messages = cJSON_DetachItemFromObjectCaseSensitive(body, "messages");
    return set_member(variables, "messages", messages, error) &&
           (json_get(variables, "tools") ||
            set_member(variables, "tools", cJSON_CreateNull(), error)) &&
           (json_get(variables, "add_generation_prompt") ||
            set_member(variables, "add_generation_prompt", cJSON_CreateBool(add_generation_prompt),
                       error));
}

bool chat_render(const struct chat_template *chat_template, cJSON *body, bool add_generation_prompt,
                 struct buffer *text, struct refusal *refusal) {
    static const char kwargs_name[] = "chat_template_kwargs";
    if (!chat_template) {
        return REFUSE(refusal, "messages",
                      "messages: the model has no chat template; send a prompt to "
                      "/v1/completions, or launch with --chat-template");
    }
    const cJSON *kwargs = json_get(body, kwargs_name);
    if (kwargs && (!cJSON_IsObject(kwargs) || json_get(kwargs, "messages"))) {
        return REFUSE(refusal, kwargs_name, "%s: expected an object, with no `messages` in it",
                      kwargs_name);
    }
    if (!flatten_messages(json_get(body, "messages"), refusal)) {
        return false;
    }
    cJSON *variables =
        kwargs ? cJSON_DetachItemFromObjectCaseSensitive(body, kwargs_name) : cJSON_CreateObject();
    bool ok = fill_variables(variables, body, add_generation_prompt, &refusal->error) &&
              chat_template_render(chat_template, variables, text, &refusal->error);
    cJSON_Delete(variables);
    return ok || REFUSE(refusal, "messages", "messages: %s", refusal->error.message);
}
