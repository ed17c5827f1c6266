/* A merge sort in the arena. qsort would not do: it need not be stable, and a comparison that fails
 * would jump over the memory that it holds. */
#include "server/text/jinja/value.h"

struct sorting {
    struct run *run;
    struct list keys;
    double direction;
    size_t *order; /* indexes of keys */
    size_t *merged;
};

static bool precedes(const struct sorting *sorting, size_t first, size_t second) {
    struct value a = sorting->keys.items[sorting->order[first]];
    struct value b = sorting->keys.items[sorting->order[second]];
    return sorting->direction * jinja_order(sorting->run, a, b) < 0;
}

static void sort_range(const struct sorting *sorting, size_t start, size_t end) {
    if (end - start < 2) {
        return;
    }
    size_t middle = start + (end - start) / 2;
    sort_range(sorting, start, middle);
    sort_range(sorting, middle, end);
    size_t left = start;
    size_t right = middle;
    for (size_t at = start; at < end; at++) {
        bool from_right = left == middle || (right < end && precedes(sorting, right, left));
        sorting->merged[at] = sorting->order[from_right ? right++ : left++];
    }
    memcpy(sorting->order + start, sorting->merged + start, (end - start) * sizeof(size_t));
}

struct list jinja_sort(struct run *run, struct list items, struct list keys, bool reverse) {
    size_t *order = jinja_allocate(run, 2 * items.count * sizeof *order);
    for (size_t index = 0; index < items.count; index++) {
        order[index] = index;
    }
    struct sorting sorting = {run, keys, reverse ? -1 : 1, order, order + items.count};
    sort_range(&sorting, 0, items.count);
    struct store sorted = {0};
    for (size_t index = 0; index < items.count; index++) {
        jinja_push(run, &sorted, items.items[order[index]]);
    }
    return list_stored(&sorted);
}
