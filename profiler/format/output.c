#include "profiler/format/output.h"

#include "engine/base/clock.h"
#include "engine/base/json.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

enum {
    MAX_PIECE_BYTES = OUTPUT_SLACK_BYTES / 4
};

bool output_open(struct output *output, const char *path, const char *partial_path, bool gzip,
                 struct error *error) {
    output->end = output->text;
    output->write_errno = 0;
    snprintf(output->path, sizeof output->path, "%s", path);
    snprintf(output->partial_path, sizeof output->partial_path, "%s", partial_path);
    unlink(partial_path);
    output->descriptor = open(partial_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (output->descriptor < 0) {
        return FAIL_ERRNO(error, "cannot write %s", path);
    }
    /* The fastest level: events are so alike that it already shrinks them tenfold. */
    output->file = gzdopen(fcntl(output->descriptor, F_DUPFD_CLOEXEC, 0), gzip ? "wb1" : "wbT");
    if (!output->file) {
        error_set_errno(error, "cannot write %s", path);
        close(output->descriptor);
        unlink(partial_path);
        return false;
    }
    gzbuffer(output->file, OUTPUT_FLUSH_BYTES / 2);
    return true;
}

static void flush(struct output *output) {
    int bytes = (int)(output->end - output->text);
    if (output->write_errno == 0 && gzwrite(output->file, output->text, bytes) != bytes) {
        output->write_errno = errno;
    }
    output->end = output->text;
}

void output_flush_if_due(struct output *output) {
    if (output->end - output->text >= OUTPUT_FLUSH_BYTES) {
        flush(output);
    }
}

bool output_close(struct output *output, bool whole, int64_t *file_bytes, struct error *error) {
    flush(output);
    bool closed = gzclose(output->file) == Z_OK;
    if (output->write_errno != 0) {
        errno = output->write_errno;
    }
    bool ok = whole && ((closed && output->write_errno == 0 && fsync(output->descriptor) == 0 &&
                         rename(output->partial_path, output->path) == 0) ||
                        FAIL_ERRNO(error, "cannot write %s", output->path));
    *file_bytes = ok ? lseek(output->descriptor, 0, SEEK_END) : 0;
    close(output->descriptor);
    if (!ok) {
        unlink(output->partial_path);
    }
    return ok;
}

void put_number(struct output *output, int64_t number) {
    char digits[20];
    char *first = digits + sizeof digits;
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
    do {
        *--first = (char)('0' + rest % 10);
        rest /= 10;
    } while (rest > 0);
    if (number < 0) {
        *--first = '-';
    }
    output->end = mempcpy(output->end, first, digits + sizeof digits - first);
}

void put_time(struct output *output, int64_t ns) {
    ns = max_i64(ns, 0);
    put_number(output, ns / NS_PER_US);
    char *point = output->end;
    put_number(output, NS_PER_US + ns % NS_PER_US); /* a 1, then the three decimals */
    *point = '.';
}

void put_string(struct output *output, const char *text) {
    struct buffer quoted = buffer_make(MAX_PIECE_BYTES);
    json_append_text(&quoted, text);
    if (quoted.failed) {
        output->write_errno = ENOMEM;
    }
    put_text(output, buffer_text(&quoted));
    buffer_free(&quoted);
}

void put_format(struct output *output, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(output->end, MAX_PIECE_BYTES, format, arguments);
    va_end(arguments);
    output->end += min_i64(length, MAX_PIECE_BYTES - 1);
}
