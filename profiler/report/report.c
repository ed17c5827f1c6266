#include "profiler/report/report.h"

#include "engine/base/file.h"

#include <openssl/evp.h>
#include <openssl/sha.h>
#include <string.h>

enum {
    MAX_REPORT_BYTES = 1 << 30
};

#define EMBED(name, path)                                                                          \
    __asm__(".pushsection .rodata\n" #name ": .incbin \"" path "\"\n.byte 0\n.popsection")

/* report.mk joins the files of assets/ into these. */
extern const char report_style[], report_script[], page_script[];
EMBED(report_style, "build/report/style.css");
EMBED(report_script, "build/report/report.js");
EMBED(page_script, "build/report/page.js");

/* The policy names the script by its hash, so no other can run, whatever the data holds. */
static void append_head(struct buffer *html, const char *script, const char *may_connect_to) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    unsigned char hash[2 * SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)script, strlen(script), digest);
    EVP_EncodeBlock(hash, digest, sizeof digest);
    buffer_printf(html,
                  "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
                  "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; "
                  "script-src 'sha256-%s'; style-src 'unsafe-inline'; img-src data:; "
                  "connect-src %s; base-uri 'none'; form-action 'none'\">\n"
                  "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
                  "<title>rankscope</title>\n<link rel=\"icon\" href=\"data:,\">\n"
                  "<style>%s</style>\n<script type=\"module\">%s</script>\n"
                  "<body>\n<noscript>This page needs JavaScript.</noscript>\n",
                  (const char *)hash, may_connect_to, report_style, script);
}

/* Only a `<` can end the element early, and JSON has one only in a string, which may escape it. */
static void append_data(struct buffer *html, const char *json) {
    buffer_append_text(html, "<script type=\"application/json\" id=\"analysis\">");
    for (const char *bracket; (bracket = strchr(json, '<')); json = bracket + 1) {
        buffer_append(html, json, bracket - json);
        buffer_append_text(html, "\\u003c");
    }
    buffer_printf(html, "%s</script>\n", json);
}

bool report_write(const char *path, const cJSON *analysis, struct error *error) {
    char *json = cJSON_PrintUnformatted(analysis);
    if (!json) {
        return FAIL_MEMORY(error);
    }
    struct buffer html = buffer_make(MAX_REPORT_BYTES);
    append_head(&html, report_script, "'none'");
    append_data(&html, json);
    cJSON_free(json);
    bool written =
        html.failed ? FAIL_MEMORY(error) : file_replace(path, html.data, html.length, error);
    buffer_free(&html);
    return written;
}

void report_append_page(struct buffer *html) {
    append_head(html, page_script, "'self'");
}
