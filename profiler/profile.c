#include "profiler/profile.h"

#include "engine/base/file.h"
#include "engine/base/json.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    FORMAT_VERSION = 1
};

_Static_assert(sizeof(struct profile_command) <= COMMAND_MAX_BYTES, "a command fits the queue");

bool profile_name_is_valid(const char *name, size_t max_bytes) {
    size_t length = 0;
    while (isalnum((unsigned char)name[length]) ||
           (length > 0 && name[length] && strchr("._-", name[length]))) {
        length++;
    }
    return length > 0 && length < max_bytes && name[length] == '\0';
}

/* The limits on the prefix and the instance id keep a name within NAME_MAX. */
struct file_name {
    char text[NAME_MAX + 1];
};

static struct file_name trace_name(const struct profile *profile, int32_t rank) {
    struct file_name name = {"front.trace.json.gz"};
    if (rank != FRONT) {
        snprintf(name.text, sizeof name.text, "%s%s%s-rank-%d.%s.pt.trace.json.gz", profile->prefix,
                 profile->prefix[0] ? "_" : "", profile->instance_id, rank, profile->id);
    }
    return name;
}

bool profile_make_folders(const struct profile *profile, struct error *error) {
    char path[PATH_MAX];
    return path_format(path, error, "%s/%s/ranks/%*s", profile->root, profile->id, NAME_MAX, "") &&
           path_format(path, error, "%s/%s/ranks", profile->root, profile->id) &&
           directory_make(path, error);
}

struct recording profile_recording(const struct profile *profile, int32_t rank) {
    struct recording recording = {
        .base = profile->base,
        .first_step = profile->first_step,
        .last_step = profile->last_step,
        .max_bytes = profile->max_bytes,
    };
    snprintf(recording.directory, PATH_MAX, "%s/%s", profile->root, profile->id);
    snprintf(recording.path, PATH_MAX, "%s/%s%s", recording.directory,
             rank == FRONT ? "" : "ranks/", trace_name(profile, rank).text);
    return recording;
}

static void append_member(struct buffer *json, const char *name, const char *text) {
    buffer_printf(json, ", \"%s\": ", name);
    json_append_text(json, text);
}

static void append_file(struct buffer *json, const struct profile *profile, int32_t rank,
                        const struct recorder_report *report) {
    buffer_printf(json, "\"bytes\": %" PRId64 ", \"events\": %" PRId64 ", \"dropped\": %" PRId64,
                  report->file_bytes, report->events, report->dropped);
    struct file_name name = trace_name(profile, rank);
    append_member(json, "file", report->failed ? NULL : name.text);
    append_member(json, "error", report->failed ? report->error.message : NULL);
}

static void add_warning(struct buffer *warnings, const char *text) {
    buffer_append_text(warnings, warnings->length > 0 ? ", " : "");
    json_append_text(warnings, text);
}

/* Scripts written for vLLM look for the ranks' files in the root itself. */
static void link_into_root(const struct profile *profile, int32_t rank, struct buffer *warnings) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", profile->root, trace_name(profile, rank).text);
    struct recording recording = profile_recording(profile, rank);
    if (link(recording.path, path) != 0) {
        struct error warning;
        error_set_errno(&warning, "cannot link rank %d's trace into %s", rank, profile->root);
        add_warning(warnings, warning.message);
    }
}

static void append_warnings(struct buffer *json, const struct profile *profile,
                            const struct profile_outcome *outcome) {
    struct buffer warnings = buffer_make(json->max_bytes);
    if (profile->last_step < profile->first_step) {
        add_warning(&warnings, "no steps were recorded");
    }
    if (outcome->reports[0].over_budget) {
        add_warning(&warnings, "the recording ended at its byte budget (max_bytes)");
    }
    for (int32_t rank = 0; rank < outcome->rank_count; rank++) {
        if (outcome->reports[rank].dropped > 0) {
            char text[96];
            snprintf(text, sizeof text, "rank %d lost %" PRId64 " events", rank,
                     outcome->reports[rank].dropped);
            add_warning(&warnings, text);
        }
        if (!outcome->reports[rank].failed) {
            link_into_root(profile, rank, &warnings);
        }
    }
    buffer_printf(json, ",\n \"warnings\": [%s]", buffer_text(&warnings));
    buffer_free(&warnings);
}

static void append_manifest(struct buffer *json, const struct profile *profile,
                            const struct profile_outcome *outcome, const char *directory) {
    time_t seconds = profile->base.wall_ns / NS_PER_S;
    struct tm utc;
    char time_text[32];
    strftime(time_text, sizeof time_text, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&seconds, &utc));
    buffer_printf(json, "{\"format_version\": %d", FORMAT_VERSION);
    append_member(json, "id", profile->id);
    append_member(json, "instance_id", profile->instance_id);
    append_member(json, "time", time_text);
    buffer_append_text(json, ",\n \"trigger\": \"request\"");
    append_member(json, "ended_by", outcome->ended_by);
    if (profile->last_step < profile->first_step) {
        buffer_append_text(json, ", \"first_step\": null, \"last_step\": null");
    } else {
        buffer_printf(json, ", \"first_step\": %" PRId64 ", \"last_step\": %" PRId64,
                      profile->first_step, profile->last_step);
    }
    buffer_append_text(json, ",\n \"directory\": ");
    json_append_text(json, directory);
    buffer_append_text(json, ",\n \"ranks\": [");
    for (int32_t rank = 0; rank < outcome->rank_count; rank++) {
        buffer_printf(json, "%s\n  {\"rank\": %d", rank > 0 ? "," : "", rank);
        append_member(json, "host", outcome->ranks[rank].host);
        buffer_append_text(
            json, ", \"clock_offset_ns\": 0, \"clock_error_ns\": 0, "); /* one host, one clock */
        append_file(json, profile, rank, &outcome->reports[rank]);
        buffer_append_text(json, "}");
    }
    buffer_append_text(json, "],\n \"front\": {");
    append_file(json, profile, FRONT, &outcome->front);
    buffer_append_text(json, "}");
    append_warnings(json, profile, outcome);
    buffer_append_text(json, "}\n");
}

bool profile_finish(const struct profile *profile, const struct profile_outcome *outcome,
                    struct buffer *manifest, struct error *error) {
    struct recording front = profile_recording(profile, FRONT);
    buffer_clear(manifest);
    append_manifest(manifest, profile, outcome, front.directory);
    char path[PATH_MAX];
    bool saved = (!manifest->failed || FAIL_MEMORY(error)) &&
                 path_format(path, error, "%s/manifest.json", front.directory) &&
                 file_replace(path, manifest->data, manifest->length, error);
    for (int32_t rank = 0; rank < outcome->rank_count; rank++) {
        if (outcome->reports[rank].failed) {
            return FAIL(error, "rank %d: %s", rank, outcome->reports[rank].error.message);
        }
    }
    return outcome->front.failed ? FAIL(error, "the front: %s", outcome->front.error.message)
                                 : saved;
}
