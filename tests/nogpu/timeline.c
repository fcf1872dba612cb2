/* Each stream is busy until some instant. Copies, fills and asserts wait in one queue, ordered by
 * the instant their stream reaches them, and are carried out by the first call made after it.
 * A missing wait therefore yields wrong values, as it can on a GPU. */
#include "nogpu.h"
#include <pthread.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

Time now;
cudaError_t sticky_error;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Stream *streams;
static Work *queue;

/* Zeroing hands whole pages back to the system, so a large torch.zeros() costs no RAM. */
static void fill(char *dst, int value, size_t bytes) {
    size_t page = getpagesize(), head = -(uintptr_t)dst % page;
    if (value || bytes < MIB) {
        memset(dst, value, bytes);
        return;
    }
    size_t body = (bytes - head) / page * page;
    memset(dst, 0, head);
    if (madvise(dst + head, body, MADV_REMOVE)) madvise(dst + head, body, MADV_DONTNEED); /* not shared */
    memset(dst + head + body, 0, bytes - head - body);
}

static void catch_up(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    now = t.tv_sec * 1000000000LL + t.tv_nsec;
    while (queue && queue->due <= now) {
        Work *w = queue;
        queue = w->next;
        if (w->type == COPY) memmove(w->dst, w->src, w->bytes);
        if (w->type == FILL) fill(w->dst, w->value, w->bytes);
        if (w->type == ASSERT && !*(const char *)w->src) sticky_error = cudaErrorAssert;
        free(w);
    }
}

int lock(void) {
    pthread_mutex_lock(&mutex);
    catch_up();
    return 0;
}
void unlock(int *unused) { pthread_mutex_unlock(&mutex); }

void wait_until(Time time) {
    while (now < time) {
        unlock(NULL);
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME,
                        &(struct timespec){time / 1000000000, time % 1000000000}, NULL);
        lock();
    }
}

void forget_queue(void) { queue = NULL; }

Stream *new_stream(int device, unsigned flags, int priority) {
    Stream *s = malloc(sizeof *s);
    *s = (Stream){.device = device, .flags = flags, .priority = priority, .next = streams};
    return streams = s;
}

/* The default stream and streams made without cudaStreamNonBlocking wait for each other. */
Time stream_ready(Stream *s) {
    Stream *legacy = &visible[s->device]->default_stream;
    Time ready = later(now, s->busy_until);
    if (s != legacy) return s->flags & cudaStreamNonBlocking ? ready : later(ready, legacy->busy_until);
    for (Stream *o = streams; o; o = o->next)
        if (o->device == s->device && !(o->flags & cudaStreamNonBlocking))
            ready = later(ready, o->busy_until);
    return ready;
}

Time device_ready(int device) {
    Time ready = later(now, visible[device]->default_stream.busy_until);
    for (Stream *s = streams; s; s = s->next)
        if (s->device == device) ready = later(ready, s->busy_until);
    return ready;
}

static bool touches(const Work *w, const char *p, const char *base, size_t bytes) {
    return p && p < base + bytes && base < p + (w->bytes ?: 1);
}

Time last_use(const void *base, size_t bytes) {
    Time last = now;
    for (Work *w = queue; w; w = w->next)
        if (touches(w, w->dst, base, bytes) || touches(w, w->src, base, bytes)) last = w->due;
    return last;
}

void schedule(Work work, Time due) {
    if (work.type == DELAY) return;
    Work **at = &queue;
    while (*at && (*at)->due <= due) at = &(*at)->next;
    work.due = due, work.next = *at;
    *(*at = malloc(sizeof work)) = work;
}

void submit(Stream *s, Work work, Time duration) {
    if (s->place.capture) return capture_work(s, work, duration);
    schedule(work, s->busy_until = stream_ready(s) + duration);
    if (work.type == COPY || work.type == FILL) catch_up(); /* an assert never fails its own launch */
}
