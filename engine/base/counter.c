#include "engine/base/counter.h"

#include "engine/base/clock.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Spinning covers the usual skew between peers. Yielding covers a peer that the front has
 * preempted, after which a futex round trip (about 60 us) no longer matters. */
enum {
    SPINS = 200
};
static const int64_t YIELD_NS = 2 * NS_PER_MS;

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void counter_add(struct counter *counter, uint32_t amount) {
    atomic_fetch_add(&counter->value, amount);
    if (atomic_load(&counter->sleepers) > 0) {
        syscall(SYS_futex, &counter->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
}

void counter_sleep(struct counter *counter, uint32_t target, int64_t timeout_ns) {
    struct timespec timeout = clock_timespec(min_i64(timeout_ns, 3600 * NS_PER_S));
    atomic_fetch_add(&counter->sleepers, 1);
    uint32_t seen = atomic_load(&counter->value);
    if ((int32_t)(seen - target) < 0) {
        syscall(SYS_futex, &counter->value, FUTEX_WAIT, seen, &timeout, NULL, 0);
    }
    atomic_fetch_sub(&counter->sleepers, 1);
}

bool counter_wait(struct counter *counter, uint32_t target, int64_t timeout_ns) {
    for (int spin = 0; spin < SPINS; spin++) {
        if (counter_reached(counter, target)) {
            return true;
        }
        relax();
    }
    int64_t start_ns = clock_now_ns();
    for (int64_t waited_ns = 0; !counter_reached(counter, target);
         waited_ns = clock_now_ns() - start_ns) {
        if (waited_ns >= timeout_ns) {
            return false;
        }
        if (waited_ns < YIELD_NS) {
            sched_yield();
        } else {
            counter_sleep(counter, target, timeout_ns - waited_ns);
        }
    }
    return true;
}
