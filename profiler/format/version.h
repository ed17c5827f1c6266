/* Of a profile's files. Every later release must read them all: tests/profiler/stored/ holds one of
 * each. Members may be added within a version, but none removed or changed in meaning. */
#pragma once

enum {
    PROFILE_FORMAT_VERSION = 1
};
