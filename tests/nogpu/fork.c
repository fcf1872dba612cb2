/* A child forked after CUDA has started cannot use it. NVML still works there. */
#include "nogpu.h"
#include <pthread.h>

static bool spoiled;

bool after_fork(const char *call) {
    if (!spoiled) return false;
    LOCK;
    trace("after fork", (Call){.kernel = call});
    return true;
}

/* Holding the lock across the fork keeps the child from inheriting it from a thread that it lacks. */
static void before(void) { lock(); }
static void in_parent(void) { unlock(NULL); }
static void in_child(void) {
    spoiled = cuda_started;
    for (int i = 0; i < visible_count; i++) visible[i]->has_context = false;
    forget_queue();
    forget_row();
    unlock(NULL);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before, in_parent, in_child); }
