#include "server/completion/served_model.h"

#include "engine/base/clock.h"
#include "engine/base/file.h"
#include "engine/base/random.h"
#include "server/hub/hub.h"

#include <string.h>

bool served_model_find(struct served_model *model, const struct model_options *options,
                       struct error *error) {
    *model = (struct served_model){
        .options = options,
        .defaults = settings_defaults(),
        .seed_key = options->seed == OPTION_UNSET ? clock_wall_ns() : options->seed,
    };
    struct hub_request request = {options->model, options->revision, options->download_directory,
                                  HUB_CONFIG};
    /* The config comes first, so that a model that cannot run is refused before its weights. */
    if (!hub_resolve(&request, model->directory, error) ||
        !model_config_load(model->directory, &model->config, error)) {
        return false;
    }
    request.parts |= options->engine.dummy_weights ? 0 : HUB_WEIGHTS;
    request.parts |= options->tokenizer ? 0 : HUB_TOKENIZER;
    if (!hub_resolve(&request, model->directory, error)) {
        return false;
    }
    if (!options->tokenizer) {
        return path_format(model->tokenizer_directory, error, "%s", model->directory);
    }
    request =
        (struct hub_request){options->tokenizer, NULL, options->download_directory, HUB_TOKENIZER};
    return hub_resolve(&request, model->tokenizer_directory, error) ||
           FAIL_CONTEXT(error, "--tokenizer");
}

static bool load_text(struct served_model *model, struct error *error) {
    const struct model_options *options = model->options;
    char path[PATH_MAX];
    if (!path_format(path, error, "%s/tokenizer.json", model->tokenizer_directory)) {
        return false;
    }
    if (!file_exists(path)) {
        return (options->engine.dummy_weights && !options->tokenizer) ||
               FAIL(error, "there is no %s; name a model that has one with --tokenizer", path);
    }
    model->tokenizer = tokenizer_load(path, error);
    return model->tokenizer &&
           chat_template_load(model->tokenizer_directory, options->chat_template,
                              &model->chat_template, error);
}

/* A file that is not there gives true and NULL. */
static bool read_optional(const char *directory, const char *name, cJSON **document,
                          struct error *error) {
    char path[PATH_MAX];
    if (!path_format(path, error, "%s/%s", directory, name)) {
        return false;
    }
    bool exists = file_exists(path);
    *document = exists ? json_read_file(path, error) : NULL;
    return *document || !exists;
}

/* An id outside the vocabulary can never be sampled, so it is left out. */
static bool add_eos_token(struct served_model *model, int64_t token, struct error *error) {
    if (token < 0 || token >= model->config.vocab_size) {
        return true;
    }
    if (model->eos_token_count == MAX_EOS_TOKENS) {
        return FAIL(error, "the model has more than %d end-of-sequence tokens", MAX_EOS_TOKENS);
    }
    model->eos_tokens[model->eos_token_count++] = (int32_t)token;
    return true;
}

static bool add_listed_eos_tokens(struct served_model *model, const char *file,
                                  struct error *error) {
    cJSON *config = NULL;
    bool ok = read_optional(model->directory, file, &config, error);
    const cJSON *listed = json_get(config, "eos_token_id");
    bool is_list = cJSON_IsArray(listed);
    for (const cJSON *id = is_list ? listed->child : listed; ok && id;
         id = is_list ? id->next : NULL) {
        int64_t token;
        ok = json_to_int64(id, &token)
                 ? add_eos_token(model, token, error)
                 : FAIL(error, "%s/%s: eos_token_id must be a token id or a list of them",
                        model->directory, file);
    }
    cJSON_Delete(config);
    return ok;
}

static bool add_tokenizer_eos_token(struct served_model *model, struct error *error) {
    cJSON *config = NULL;
    bool ok = read_optional(model->tokenizer_directory, "tokenizer_config.json", &config, error);
    const cJSON *token = json_get(config, "eos_token");
    const char *spelling =
        cJSON_IsObject(token) ? json_get_string(token, "content") : cJSON_GetStringValue(token);
    if (spelling) {
        ok = add_eos_token(model, tokenizer_find(model->tokenizer, spelling), error);
    }
    cJSON_Delete(config);
    return ok;
}

static bool load_eos_tokens(struct served_model *model, struct error *error) {
    return add_listed_eos_tokens(model, "generation_config.json", error) &&
           (model->eos_token_count > 0 || add_listed_eos_tokens(model, "config.json", error)) &&
           (!model->tokenizer || add_tokenizer_eos_token(model, error));
}

static bool load_defaults(struct served_model *model, struct error *error) {
    const char *source = model->options->generation_config;
    if (strcmp(source, "vllm") == 0) {
        return true;
    }
    bool is_own = strcmp(source, "auto") == 0;
    const char *directory = is_own ? model->directory : source;
    cJSON *config = NULL;
    if (!read_optional(directory, "generation_config.json", &config, error)) {
        return false;
    }
    if (!config) {
        return is_own || FAIL(error,
                              "--generation-config: there is no %s/generation_config.json; give "
                              "auto, vllm or a folder that has one",
                              directory);
    }
    struct refusal refusal = {0};
    bool ok = settings_read(&model->defaults, REQUEST_DEFAULTS, config, model->config.vocab_size,
                            &refusal);
    cJSON_Delete(config);
    return ok || FAIL(error, "%s/generation_config.json: %s; --generation-config vllm ignores it",
                      directory, refusal.error.message);
}

bool served_model_launch(struct served_model *model, const struct engine_listener *listener,
                         struct error *error) {
    struct engine_options options = model->options->engine;
    options.model_directory = model->directory;
    model->engine = engine_create(&options, &model->config, listener, error);
    return model->engine && load_text(model, error) && load_eos_tokens(model, error) &&
           load_defaults(model, error);
}

void served_model_set_ready(struct served_model *model) {
    model->max_sequence_tokens = engine_status(model->engine).max_sequence_tokens;
}

void served_model_close(struct served_model *model) {
    engine_destroy(model->engine);
    if (model->chat_template) {
        chat_template_destroy(model->chat_template);
    }
    if (model->tokenizer) {
        tokenizer_destroy(model->tokenizer);
    }
}

uint64_t served_model_draw_seed(struct served_model *model) {
    /* The complement keeps these apart from the choices of a request that brings the same seed. */
    return random_bits(model->seed_key, ~model->seeds_drawn++);
}
