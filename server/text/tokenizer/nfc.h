/* Unicode's canonical composition, in near-linear time on any text. */
#pragma once

#include "engine/base/buffer.h"

/* Replaces the contents of `normalized` with the NFC form of valid UTF-8. False: out of memory. */
MUST_CHECK bool nfc_normalize(const char *text, size_t length, struct buffer *normalized);
