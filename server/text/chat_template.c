#include "server/text/chat_template.h"

#include "engine/base/file.h"
#include "engine/base/utf8.h"
#include "server/text/jinja/jinja.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_SOURCE_BYTES = 1 << 20
};

struct chat_template {
    struct jinja *jinja;
    cJSON *defaults; /* the variables that a render has unless it is given others */
};

/* Leaves `*json` NULL where there is no such file. */
static bool read_optional(const char *directory, const char *name, cJSON **json,
                          struct error *error) {
    char path[PATH_MAX];
    if (!path_format(path, error, "%s/%s", directory, name)) {
        return false;
    }
    if (!file_exists(path)) {
        return true;
    }
    *json = json_read_file(path, error);
    return *json != NULL;
}

/* A token is its text, or an object with the text as "content". */
static const char *token_text(const cJSON *token) {
    return cJSON_IsObject(token) ? json_get_string(token, "content") : cJSON_GetStringValue(token);
}

static bool add_token_list(cJSON *defaults, const char *name, const cJSON *tokens) {
    cJSON *texts = cJSON_AddArrayToObject(defaults, name);
    bool ok = texts != NULL;
    for (const cJSON *token = tokens->child; ok && token; token = token->next) {
        const char *text = token_text(token);
        ok = !text || cJSON_AddItemToArray(texts, cJSON_CreateString(text));
    }
    return ok;
}

static bool ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text);
    return length >= strlen(suffix) && strcmp(text + length - strlen(suffix), suffix) == 0;
}

/* Adds the members such as `bos_token` that `defaults` lacks. False if memory ran out. */
static bool add_special_tokens(cJSON *defaults, const cJSON *object) {
    bool ok = true;
    const cJSON *first = object && cJSON_IsObject(object) ? object->child : NULL;
    for (const cJSON *member = first; ok && member; member = member->next) {
        const char *name = member->string;
        const char *text = ends_with(name, "_token") ? token_text(member) : NULL;
        bool is_list = strcmp(name, "additional_special_tokens") == 0 && cJSON_IsArray(member);
        if (text && !json_get(defaults, name)) {
            ok = cJSON_AddStringToObject(defaults, name, text) != NULL;
        } else if (is_list && !json_get(defaults, name)) {
            ok = add_token_list(defaults, name, member);
        }
    }
    return ok;
}

/* `transformers` always passes `tools`, `documents` and `add_generation_prompt`. */
static bool load_defaults(struct chat_template *chat_template, const char *directory,
                          const cJSON *config, struct error *error) {
    cJSON *map = NULL;
    if (!read_optional(directory, "special_tokens_map.json", &map, error)) {
        return false;
    }
    cJSON *defaults = cJSON_CreateObject();
    chat_template->defaults = defaults;
    bool ok = cJSON_AddNullToObject(defaults, "tools") &&
              cJSON_AddNullToObject(defaults, "documents") &&
              cJSON_AddFalseToObject(defaults, "add_generation_prompt") &&
              add_special_tokens(defaults, config) &&
              add_special_tokens(defaults, json_get(config, "extra_special_tokens")) &&
              add_special_tokens(defaults, map);
    cJSON_Delete(map);
    return ok || FAIL_MEMORY(error);
}

/* `origin` says where the source is from, for errors. */
static bool compile_text(const char *source, size_t length, const char *origin,
                         struct jinja **jinja, struct error *error) {
    if (length > MAX_SOURCE_BYTES) {
        return FAIL(error, "%s is over the limit of %d bytes", origin, MAX_SOURCE_BYTES);
    }
    if (utf8_valid_length(source, length) < length) {
        return FAIL(error, "%s is not UTF-8", origin);
    }
    size_t skipped = strncmp(source, UTF8_BOM, UTF8_BOM_BYTES) == 0 ? UTF8_BOM_BYTES : 0;
    *jinja = jinja_compile(source + skipped, length - skipped, error);
    return *jinja || FAIL_CONTEXT(error, "%s", origin);
}

static bool compile_file(const char *path, struct jinja **jinja, struct error *error) {
    struct buffer source = buffer_make(MAX_SOURCE_BYTES);
    bool ok = file_read_text(path, &source, error) &&
              compile_text(buffer_text(&source), source.length, path, jinja, error);
    buffer_free(&source);
    return ok;
}

static bool compile_override(const char *override, struct jinja **jinja, struct error *error) {
    if (file_exists(override)) {
        return compile_file(override, jinja, error);
    }
    if (!strstr(override, "{{") && !strstr(override, "{%")) {
        return FAIL(error, "the chat template '%.300s' looks like a path, but no such file exists",
                    override);
    }
    return compile_text(override, strlen(override), "the given chat template", jinja, error);
}

/* The config's entry is a string, or a list of objects with a name and a template. */
static bool compile_entry(const cJSON *entry, struct jinja **jinja, struct error *error) {
    static const char origin[] = "the chat_template of tokenizer_config.json";
    const char *source = cJSON_GetStringValue(entry);
    for (const cJSON *named = entry->child; named; named = named->next) {
        const char *name = json_get_string(named, "name");
        if (name && strcmp(name, "default") == 0) {
            source = json_get_string(named, "template");
        }
    }
    if (!source) {
        return FAIL(error, "%s is neither a string nor a list with a template named \"default\"",
                    origin);
    }
    return compile_text(source, strlen(source), origin, jinja, error);
}

/* Leaves `*jinja` NULL where the model has no template. */
static bool compile_own(const char *directory, const cJSON *config, struct jinja **jinja,
                        struct error *error) {
    char path[PATH_MAX];
    if (!path_format(path, error, "%s/chat_template.jinja", directory)) {
        return false;
    }
    if (file_exists(path)) {
        return compile_file(path, jinja, error);
    }
    const cJSON *entry = json_get(config, "chat_template");
    return !entry || compile_entry(entry, jinja, error);
}

bool chat_template_load(const char *directory, const char *override, struct chat_template **loaded,
                        struct error *error) {
    *loaded = NULL;
    struct chat_template *chat_template = calloc(1, sizeof *chat_template);
    if (!chat_template) {
        return FAIL_MEMORY(error);
    }
    cJSON *config = NULL;
    bool ok = read_optional(directory, "tokenizer_config.json", &config, error) &&
              load_defaults(chat_template, directory, config, error) &&
              (override ? compile_override(override, &chat_template->jinja, error)
                        : compile_own(directory, config, &chat_template->jinja, error));
    cJSON_Delete(config);
    if (ok && chat_template->jinja) {
        *loaded = chat_template;
    } else {
        chat_template_destroy(chat_template);
    }
    return ok;
}

void chat_template_destroy(struct chat_template *chat_template) {
    if (chat_template) {
        jinja_destroy(chat_template->jinja);
        cJSON_Delete(chat_template->defaults);
        free(chat_template);
    }
}

bool chat_template_render(const struct chat_template *chat_template, const cJSON *variables,
                          struct buffer *prompt, struct error *error) {
    return jinja_render(chat_template->jinja, chat_template->defaults, variables, prompt, error);
}
