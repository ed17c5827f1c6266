/* Brings one file into the cache. A blob gets its name only once its size and hash are right and it
 * is on the disk; until then it is an .incomplete file, which the next attempt continues. */
#pragma once

#include "server/hub/client.h"

/* Downloads the blob unless it is there, and links it into the snapshot. Waits for any other
 * process that is at the same blob. */
MUST_CHECK bool hub_download(struct hub_client *client, const struct hub_cache *cache,
                             const struct hub_file *file, struct error *error);
