/* Runs a launch a block at a time, with a fiber for each thread. */
#include "tests/gpu/emulator/emulator.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum {
    MAX_THREADS = 1024,
    MAX_COPIES = 64, /* in flight in one thread */
    COPY_BYTES = 16,
    POISON = 0xff, /* NaN, as bfloat16 and as float */
    PAGE_BYTES = 4096,
    STACK_BYTES = 32 * PAGE_BYTES
};

enum state {
    READY,
    AT_COLLECTIVE,
    AT_BARRIER,
    RETURNED
};

struct copy {
    void *to;
    const void *from; /* NULL: zeros */
    int32_t group;
};

/* The compiler's own setjmp, which makes no system call and which no sanitizer intercepts. */
struct context {
    void *words[5];
};

struct fiber {
    struct context context;
    enum state state;
    int barrier_line;
    emulator_collective *collective;
    void *operands;
    int32_t open_group;
    int32_t copy_count;
    struct copy copies[MAX_COPIES];
};

/* One launch runs at a time, and the lock guards all of this. Fibers last for the process. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct fiber fibers[MAX_THREADS];
static uint32_t fiber_count;
static struct context scheduler;
static const struct emulated_launch *running;
static bool reversed;

__thread struct emulator_place emulator_place;

static void require(bool holds, const char *rule) {
    if (!holds) {
        fprintf(stderr, "emulator: %s, block %u: %s\n", running->name, emulator_place.block.x,
                rule);
        abort();
    }
}

/* --- Switching */

#define SWITCHES __attribute__((noinline, no_sanitize("address", "undefined")))

SWITCHES static void jump(struct context *to) {
    __builtin_longjmp(to->words, 1);
}

SWITCHES static void switch_context(struct context *from, struct context *to) {
    if (!__builtin_setjmp(from->words)) {
        jump(to);
    }
}

SWITCHES static void enter(const ucontext_t *start) {
    if (!__builtin_setjmp(scheduler.words)) {
        setcontext(start);
    }
}

static struct fiber *current(void) {
    return &fibers[emulator_place.thread.x];
}

static void pause_as(enum state state) {
    struct fiber *fiber = current();
    fiber->state = state;
    switch_context(&fiber->context, &scheduler);
}

static void fiber_main(void) {
    for (;;) {
        pause_as(RETURNED);
        running->thread_main(running->arguments);
        require(current()->copy_count == 0, "a thread returned with copies in flight");
    }
}

static void add_fiber(void) {
    char *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    require(stack != MAP_FAILED && mprotect(stack, PAGE_BYTES, PROT_NONE) == 0, "out of memory");
    ucontext_t start;
    getcontext(&start);
    /* Stacks that all began at one offset in a page would evict each other from the cache. */
    start.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES - fiber_count % 64 * 576};
    makecontext(&start, fiber_main, 0);
    emulator_place.thread.x = fiber_count++;
    enter(&start);
}

/* --- What threads call */

void emulator_barrier(int line) {
    current()->barrier_line = line;
    pause_as(AT_BARRIER);
}

void emulator_join_warp(emulator_collective *collective, void *operands) {
    current()->collective = collective;
    current()->operands = operands;
    pause_as(AT_COLLECTIVE);
}

void emulator_check_shared(const void *pointer) {
    uintptr_t offset = (uintptr_t)pointer - (uintptr_t)emulator_place.shared;
    require(offset % COPY_BYTES == 0, "a misaligned address in shared memory");
    require(offset / COPY_BYTES < running->shared_bytes / COPY_BYTES,
            "an address outside shared memory");
}

void emulator_copy_async(void *to, const void *from, bool reads) {
    struct fiber *fiber = current();
    emulator_check_shared(to);
    require((uintptr_t)from % COPY_BYTES == 0, "a copy from a misaligned address");
    require(fiber->copy_count < MAX_COPIES, "too many copies in flight");
    fiber->copies[fiber->copy_count++] = (struct copy){to, reads ? from : NULL, fiber->open_group};
    memset(to, POISON, COPY_BYTES);
}

void emulator_commit_copies(void) {
    current()->open_group++;
}

void emulator_wait_for_copies(int pending_groups) {
    static const char ZEROS[COPY_BYTES];
    struct fiber *fiber = current();
    int32_t kept = 0;
    for (const struct copy *copy = fiber->copies; copy < fiber->copies + fiber->copy_count;
         copy++) {
        if (copy->group < fiber->open_group - pending_groups) {
            memcpy(copy->to, copy->from ? copy->from : ZEROS, COPY_BYTES);
        } else {
            fiber->copies[kept++] = *copy;
        }
    }
    fiber->copy_count = kept;
}

/* --- Scheduling */

static uint32_t in_order(uint32_t turn, uint32_t count) {
    return reversed ? count - 1 - turn : turn;
}

/* Returns false if no lane waits for one. */
static bool run_collective(struct fiber *lanes) {
    void *operands[EMULATOR_LANES];
    int waiting = 0;
    bool same = true;
    for (int lane = 0; lane < EMULATOR_LANES; lane++) {
        waiting += lanes[lane].state == AT_COLLECTIVE;
        same = same && lanes[lane].collective == lanes[0].collective;
        operands[lane] = lanes[lane].operands;
    }
    if (waiting == 0) {
        return false;
    }
    require(waiting == EMULATOR_LANES && same, "a warp's lanes diverged at a collective");
    lanes[0].collective(operands);
    return true;
}

/* Until each lane has returned or is at a barrier. */
static void run_warp(uint32_t first_thread) {
    do {
        for (uint32_t turn = 0; turn < EMULATOR_LANES; turn++) {
            emulator_place.thread.x = first_thread + in_order(turn, EMULATOR_LANES);
            if (current()->state != RETURNED) {
                switch_context(&scheduler, &current()->context);
            }
        }
    } while (run_collective(&fibers[first_thread]));
}

/* Returns false if no thread waits at one. */
static bool reached_barrier(uint32_t threads) {
    int line = 0;
    for (const struct fiber *fiber = fibers; fiber < fibers + threads; fiber++) {
        if (fiber->state == AT_BARRIER) {
            require(line == 0 || line == fiber->barrier_line, "threads wait at different barriers");
            line = fiber->barrier_line;
        }
    }
    return line != 0;
}

static void run_block(uint32_t threads) {
    memset(emulator_place.shared, POISON, running->shared_bytes);
    for (uint32_t thread = 0; thread < threads; thread++) {
        fibers[thread].state = READY;
        fibers[thread].open_group = 0;
    }
    uint32_t warps = threads / EMULATOR_LANES;
    do {
        for (uint32_t turn = 0; turn < warps; turn++) {
            run_warp(in_order(turn, warps) * EMULATOR_LANES);
        }
    } while (reached_barrier(threads));
}

void emulator_run(const struct emulated_launch *launch) {
    pthread_mutex_lock(&lock);
    const char *order = getenv("EMULATOR_ORDER");
    reversed = order && strcmp(order, "reverse") == 0;
    running = launch;
    uint32_t blocks = launch->grid[0];
    uint32_t threads = launch->block[0];
    emulator_place = (struct emulator_place){.block_size = {threads}, .grid_size = {blocks}};
    require(threads % EMULATOR_LANES == 0 && threads <= MAX_THREADS,
            "a block must be whole warps, at most 32 of them");
    require(posix_memalign(&emulator_place.shared, 128, launch->shared_bytes) == 0,
            "out of memory");
    while (fiber_count < threads) {
        add_fiber();
    }
    for (uint32_t turn = 0; turn < blocks; turn++) {
        emulator_place.block.x = in_order(turn, blocks);
        run_block(threads);
    }
    free(emulator_place.shared);
    pthread_mutex_unlock(&lock);
}
