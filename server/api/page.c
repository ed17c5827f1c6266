/* The page at `/`. */
#include "profiler/report/report.h"
#include "server/api/errors.h"
#include "server/api/routes.h"

void route_page(struct api *api, struct http_exchange *exchange) {
    (void)api;
    struct buffer html = buffer_make(MAX_REPLY_BYTES);
    report_append_page(&html);
    /* Another site could frame the page and steer a click onto Start. */
    http_add_header(exchange, "X-Frame-Options", "DENY");
    struct http_head head = {.status = 200, .content_type = "text/html; charset=utf-8"};
    http_reply(exchange, &head, &html);
}
