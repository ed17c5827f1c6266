/* Lines on standard error, each written whole. Any thread of any process may call. */
#pragma once

#include "engine/base/macros.h"

void log_info(const char *format, ...) PRINTF_LIKE(1);
void log_warning(const char *format, ...) PRINTF_LIKE(1);
void log_error(const char *format, ...) PRINTF_LIKE(1);
