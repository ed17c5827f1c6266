/* Whole files and folders. Every error names the path. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/base/error.h"

#include <limits.h>

/* Formats a path, or fails where it would not fit. */
MUST_CHECK bool path_format(char path[PATH_MAX], struct error *error, const char *format, ...)
    PRINTF_LIKE(3);

/* The path of a module, which lies beside this program's file. */
MUST_CHECK bool path_beside_program(char path[PATH_MAX], const char *name, struct error *error);

bool file_exists(const char *path);

/* Looks for a program on PATH. */
MUST_CHECK bool program_find(const char *name, char path[PATH_MAX]);

/* Appends the file to `contents`; fails on one that passes the buffer's maximum. */
MUST_CHECK bool file_read(const char *path, struct buffer *contents, struct error *error);

/* As file_read, for what a person may have saved: drops a byte-order mark and requires UTF-8. */
MUST_CHECK bool file_read_text(const char *path, struct buffer *contents, struct error *error);

/* Writes every byte to a descriptor; on failure errno has the cause. */
MUST_CHECK bool file_write_all(int descriptor, const void *bytes, size_t length);

/* Makes `path` appear by rename, whole or not at all. */
MUST_CHECK bool file_replace(const char *path, const void *bytes, size_t length,
                             struct error *error);

/* As `mkdir -p`. */
MUST_CHECK bool directory_make(const char *path, struct error *error);

/* Closes a descriptor unless it is negative, and sets it to -1. */
void file_close(int *descriptor);
