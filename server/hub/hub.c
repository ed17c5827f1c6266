/* Which files make a model, and whether the cache has them.
 *
 * Other programs fill the cache too, and do not always note what a model lacks. So a file that the
 * cache knows nothing of counts as absent if the main file of its part is there. That is sound for
 * our own downloads, wherever they were cut, because a part's main file is fetched last. */
#include "server/hub/hub.h"

#include "engine/base/file.h"
#include "engine/base/json.h"
#include "engine/base/log.h"
#include "server/hub/download.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#define CONFIG "config.json"
#define TOKENIZER "tokenizer.json"
#define WEIGHTS "model.safetensors"
#define WEIGHTS_INDEX "model.safetensors.index.json"

/* In the order of fetching. The weights follow. */
static const struct small_file {
    const char *name;
    enum hub_parts part;
    bool is_main;
} small_files[] = {
    {"tokenizer_config.json", HUB_TOKENIZER, false},
    {"special_tokens_map.json", HUB_TOKENIZER, false},
    {"chat_template.jinja", HUB_TOKENIZER, false},
    {TOKENIZER, HUB_TOKENIZER, true},
    {"generation_config.json", HUB_CONFIG, false},
    {CONFIG, HUB_CONFIG, true},
};

struct resolver {
    unsigned parts;
    const char *revision;
    struct hub_settings settings;
    struct hub_cache cache;
    struct hub_client *client;
};

static bool is_present(const struct resolver *resolver, const char *name) {
    return hub_cache_look_up(&resolver->cache, name) == HUB_PRESENT;
}

typedef bool shard_visitor(struct resolver *resolver, const char *name, struct error *error);

/* Visits the shard of each tensor in the cached index, until a visit fails. */
static bool visit_shards(struct resolver *resolver, shard_visitor *visit, struct error *error) {
    char path[PATH_MAX];
    if (!hub_cache_path(&resolver->cache, WEIGHTS_INDEX, path, error)) {
        return false;
    }
    cJSON *index = json_read_file(path, error);
    const cJSON *map = json_get(index, "weight_map");
    const cJSON *entry = cJSON_IsObject(map) ? map->child : NULL;
    bool ok = index && (entry || FAIL(error, "%s has no weight_map", path));
    for (; ok && entry; entry = entry->next) {
        const char *name = cJSON_IsString(entry) ? entry->valuestring : "";
        ok = hub_is_file_name(name)
                 ? visit(resolver, name, error)
                 : FAIL(error, "%s: the shard \"%.80s\" is not a plain file name", path, name);
    }
    cJSON_Delete(index);
    return ok;
}

/* --- What the cache has */

static bool require_cached(struct resolver *resolver, const char *name, struct error *error) {
    return is_present(resolver, name) ||
           FAIL(error, "%s is not in the cache at %s", name, resolver->settings.cache);
}

/* Whether the files that the request cannot do without are cached; the error names one. */
static bool has_essentials(struct resolver *resolver, struct error *error) {
    if (resolver->parts == HUB_TOKENIZER) {
        return require_cached(resolver, TOKENIZER, error);
    }
    if ((resolver->parts & HUB_CONFIG) && !require_cached(resolver, CONFIG, error)) {
        return false;
    }
    if (!(resolver->parts & HUB_WEIGHTS) || require_cached(resolver, WEIGHTS, error)) {
        return true;
    }
    return is_present(resolver, WEIGHTS_INDEX) && visit_shards(resolver, require_cached, error);
}

/* A small file that the model has, or may have, and the cache lacks; or NULL. */
static const char *find_lacking(const struct resolver *resolver) {
    for (size_t row = COUNT_OF(small_files); row-- > 0;) {
        const struct small_file *file = &small_files[row];
        if (!(resolver->parts & file->part)) {
            continue;
        }
        enum hub_presence presence = hub_cache_look_up(&resolver->cache, file->name);
        if (presence == HUB_MISSING || (presence == HUB_UNKNOWN && file->is_main)) {
            return file->name;
        }
    }
    return NULL;
}

/* --- What the hub has */

static enum hub_outcome describe(struct resolver *resolver, const char *revision,
                                 struct hub_file *file, struct error *error) {
    enum hub_outcome outcome;
    int failures = 0;
    do {
        outcome = hub_client_describe(resolver->client, revision, file, error);
    } while (outcome == HUB_TRANSIENT && hub_client_should_retry(++failures, error));
    return outcome;
}

/* Asks which commit the revision is now. Every later request names that commit. */
static bool pin_commit(struct resolver *resolver, const char *model, struct error *error) {
    resolver->client = hub_client_create(&resolver->settings, model, error);
    struct hub_file file = {.name = resolver->parts == HUB_TOKENIZER ? TOKENIZER : CONFIG};
    if (!resolver->client || describe(resolver, resolver->revision, &file, error) != HUB_DONE) {
        return false;
    }
    memcpy(resolver->cache.commit, file.commit, sizeof file.commit);
    return true;
}

/* Leaves the file in the cache, or known to be absent. */
static bool fetch(struct resolver *resolver, const char *name, struct error *error) {
    struct hub_cache *cache = &resolver->cache;
    enum hub_presence presence = hub_cache_look_up(cache, name);
    if (presence == HUB_PRESENT || presence == HUB_ABSENT) {
        return true;
    }
    struct hub_file file = {.name = name};
    enum hub_outcome outcome = describe(resolver, cache->commit, &file, error);
    if (outcome != HUB_DONE) {
        return outcome == HUB_NO_FILE && hub_cache_note_absent(cache, name, error);
    }
    if (strcmp(file.commit, cache->commit) != 0) {
        return FAIL(error, "the hub gave %s of the commit %s, not %s; check HF_ENDPOINT", name,
                    file.commit, cache->commit);
    }
    return hub_download(resolver->client, cache, &file, error);
}

static bool fetch_shard(struct resolver *resolver, const char *name, struct error *error) {
    return fetch(resolver, name, error) &&
           (is_present(resolver, name) ||
            FAIL(error, WEIGHTS_INDEX " names %s, which this model does not have", name));
}

static bool fetch_weights(struct resolver *resolver, struct error *error) {
    if (!fetch(resolver, WEIGHTS, error)) {
        return false;
    }
    if (is_present(resolver, WEIGHTS)) {
        return true;
    }
    if (!fetch(resolver, WEIGHTS_INDEX, error)) {
        return false;
    }
    if (!is_present(resolver, WEIGHTS_INDEX)) {
        return FAIL(error, "this model has no safetensors weights (" WEIGHTS " or " WEIGHTS_INDEX
                           "); choose a copy that has, or convert it with save_pretrained");
    }
    return visit_shards(resolver, fetch_shard, error);
}

/* The revision moves to the new commit last, so an older snapshot serves until this one is whole.
 */
static bool fetch_parts(struct resolver *resolver, struct error *error) {
    for (size_t row = 0; row < COUNT_OF(small_files); row++) {
        const struct small_file *file = &small_files[row];
        if ((resolver->parts & file->part) && !fetch(resolver, file->name, error)) {
            return false;
        }
    }
    return (!(resolver->parts & HUB_WEIGHTS) || fetch_weights(resolver, error)) &&
           hub_cache_note_revision(&resolver->cache, resolver->revision, error);
}

static bool fill_cache(struct resolver *resolver, const char *model, struct error *error) {
    bool usable = has_essentials(resolver, error);
    const char *lacking = find_lacking(resolver);
    if (usable && !lacking) {
        return true;
    }
    bool offline = resolver->settings.offline;
    if (!offline && pin_commit(resolver, model, error)) {
        return fetch_parts(resolver, error);
    }
    if (usable) {
        log_warning("%s: going on without %s, which is not cached: %s", model, lacking,
                    offline ? "HF_HUB_OFFLINE is set" : error->message);
        return true;
    }
    if (offline) {
        error_set(error, "%s, and HF_HUB_OFFLINE is set; unset it to download, or give a folder",
                  error->message);
    }
    return false;
}

static bool resolve_id(const struct hub_request *request, char directory[PATH_MAX],
                       struct error *error) {
    struct resolver resolver = {
        .parts = request->parts,
        .revision = request->revision ? request->revision : "main",
    };
    if (!hub_is_revision(resolver.revision)) {
        return FAIL(error, "the revision \"%.80s\" is no branch, tag or commit", resolver.revision);
    }
    struct hub_cache *cache = &resolver.cache;
    bool ok =
        hub_settings_read(&resolver.settings, request->cache_directory, error) &&
        hub_cache_open(cache, resolver.settings.cache, request->model, resolver.revision, error) &&
        fill_cache(&resolver, request->model, error) &&
        path_format(directory, error, "%s/snapshots/%s", cache->folder, cache->commit);
    hub_client_destroy(resolver.client);
    return ok;
}

bool hub_resolve(const struct hub_request *request, char directory[PATH_MAX], struct error *error) {
    const char *model = request->model;
    struct stat status;
    if (stat(model, &status) == 0) {
        return S_ISDIR(status.st_mode)
                   ? path_format(directory, error, "%s", model)
                   : FAIL(error, "%s is a file; give the folder that holds the model", model);
    }
    if (hub_is_model_id(model)) {
        return resolve_id(request, directory, error) || FAIL_CONTEXT(error, "%s", model);
    }
    if (errno != ENOENT) {
        return FAIL_ERRNO(error, "cannot open the folder %.300s", model);
    }
    return FAIL(error, "%.300s: no such folder; give one that exists, or an id such as owner/name",
                model);
}
