#include "engine/base/clock.h"
#include "engine/trace/clock_log.h"
#include "tests/support/unit.h"

#include <stdlib.h>

/* The front's clock at a time of a host's that is 1,000 s ahead and 50 parts a million slow. */
static int64_t true_front_ns(int64_t host_ns) {
    return host_ns - 1000 * NS_PER_S + host_ns / 20000;
}

static void a_drifting_clock_is_followed_within_the_stated_error(void **state) {
    (void)state;
    static struct clock_log log;
    /* Twice a second, for longer than the log holds. Most samples are poor, and off by all that
     * they allow. */
    for (int64_t index = 0; index < 2000; index++) {
        int64_t at_ns = 2000 * NS_PER_S + index * NS_PER_S / 2;
        int64_t error_ns = index % 3 == 0 ? 10 * NS_PER_US : 2 * NS_PER_MS;
        int64_t offset_ns = true_front_ns(at_ns) - at_ns + (index % 2 ? error_ns : -error_ns);
        clock_log_add(&log, &(struct clock_sample){at_ns, offset_ns, error_ns});
    }
    int64_t start_ns = 2900 * NS_PER_S + 300 * NS_PER_MS;
    int64_t end_ns = start_ns + 60 * NS_PER_S;
    struct clock_map map = {clock_log_find(&log, true_front_ns(start_ns)),
                            clock_log_find(&log, true_front_ns(end_ns))};
    int64_t error_ns = max_i64(map.first.error_ns, map.last.error_ns);
    assert_in_range(error_ns, 10 * NS_PER_US, 100 * NS_PER_US);
    for (int64_t time_ns = start_ns; time_ns <= end_ns; time_ns += 100 * NS_PER_MS) {
        assert_in_range(llabs(clock_map_apply(&map, time_ns) - true_front_ns(time_ns)), 0,
                        error_ns);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_drifting_clock_is_followed_within_the_stated_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
