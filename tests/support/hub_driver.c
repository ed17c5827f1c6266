/* hub_driver MODEL PARTS [REVISION [CACHE]]: prints the model's folder. PARTS is a sum of
 * `enum hub_parts`. */
#include "server/hub/hub.h"

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    if (argc < 3) {
        fputs("usage: hub_driver MODEL PARTS [REVISION [CACHE]]\n", stderr);
        return 2;
    }
    struct hub_request request = {
        .model = argv[1],
        .parts = strtoul(argv[2], NULL, 10),
        .revision = argc > 3 ? argv[3] : NULL,
        .cache_directory = argc > 4 ? argv[4] : NULL,
    };
    char directory[PATH_MAX];
    struct error error;
    if (!hub_resolve(&request, directory, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 2;
    }
    puts(directory);
    return 0;
}
