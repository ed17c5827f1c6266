#include "engine/base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

static void write_line(const char *level, const char *format, va_list arguments) {
    time_t now = time(NULL);
    struct tm local;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%m-%d %H:%M:%S", localtime_r(&now, &local));
    char text[2048];
    vsnprintf(text, sizeof text, format, arguments);
    fprintf(stderr, "%s %s %s\n", level, stamp, text);
}

#define DEFINE_LEVEL(function, level)                                                              \
    void function(const char *format, ...) {                                                       \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        write_line(level, format, arguments);                                                      \
        va_end(arguments);                                                                         \
    }

DEFINE_LEVEL(log_info, "INFO")
DEFINE_LEVEL(log_warning, "WARNING")
DEFINE_LEVEL(log_error, "ERROR")
