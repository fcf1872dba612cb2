/* The pretend machine (NOGPU_DEVICES, CUDA_VISIBLE_DEVICES) and the call trace (NOGPU_TRACE). */
#include "nogpu.h"
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

Device gpus[MAX_GPUS], *visible[MAX_VISIBLE];
int gpu_count, visible_count;
bool cuda_started;

static const struct {
    const char *name;
    int compute_slices;
    size_t mib;
} PROFILES[] = {
    {"1g.5gb", 1, 4864},   {"2g.10gb", 2, 9856},  {"3g.20gb", 3, 19968},
    {"4g.20gb", 4, 19968}, {"7g.40gb", 7, 40192}, {0},
};

static void bad_setting(const char *text) {
    fprintf(stderr, "nogpu: cannot use '%s' in NOGPU_DEVICES\n", text);
    _exit(2);
}

static void set_uuid(Device *d) {
    char *out = d->uuid + sprintf(d->uuid, d->parent ? "MIG" : "GPU");
    for (int i = 0; i < 16; i++) {
        d->raw_uuid[i] = (d->gpu << 4 | (d->parent ? d->slot + 1 : 0)) + 37 * (i + 1);
        out +=
            sprintf(out, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", d->raw_uuid[i]);
    }
}

static void add_slice(Device *gpu, int slot, const char *profile) {
    if (!strcmp(profile, "-")) return;
    int p = 0;
    while (PROFILES[p].name && strcmp(PROFILES[p].name, profile)) p++;
    if (!PROFILES[p].name || slot >= MAX_SLICES) bad_setting(profile);
    Device *d = gpu->slices[slot] = malloc(sizeof *d);
    *d = (Device){.parent = gpu,
                  .gpu = gpu->gpu,
                  .slot = slot,
                  .total = PROFILES[p].mib * MIB,
                  .compute_slices = PROFILES[p].compute_slices,
                  .sms = 14 * PROFILES[p].compute_slices};
    snprintf(d->name, sizeof d->name, "%.64s MIG %s", gpu->name, profile);
    set_uuid(d);
}

static void parse_gpus(void) {
    char *rest = strdup(getenv("NOGPU_DEVICES") ?: "16384"), *item, *end;
    while ((item = strsep(&rest, ",")) && *item) {
        if (gpu_count == MAX_GPUS) bad_setting(item);
        Device *gpu = &gpus[gpu_count];
        *gpu = (Device){.gpu = gpu_count, .sms = 108, .total = strtoul(item, &end, 10) * MIB};
        gpu_count++;
        gpu->mig_enabled = *end;
        strcpy(gpu->name, gpu->mig_enabled ? "Stand-in A100-SXM4-40GB" : "Stand-in GPU");
        set_uuid(gpu);
        if (gpu->mig_enabled) {
            gpu->total = 40960 * MIB;
            for (int slot = 0; item; slot++) add_slice(gpu, slot, strsep(&item, "+"));
        } else if (gpu->total <= CONTEXT_BYTES)
            bad_setting(item);
    }
}

void find_gpus(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, parse_gpus);
}

Device *device_by_uuid(const char *prefix) {
    for (int g = 0; g < gpu_count && strlen(prefix) > 4; g++)
        for (int s = -1; s < MAX_SLICES; s++) {
            Device *d = s < 0 ? &gpus[g] : gpus[g].slices[s];
            if (d && !strncmp(d->uuid, prefix, strlen(prefix))) return d;
        }
    return NULL;
}

static void offer(Device *d) {
    if (!d || visible_count == MAX_VISIBLE) return;
    if (d->mig_enabled)
        for (int s = 0; s < MAX_SLICES; s++) offer(d->slices[s]);
    else
        visible[visible_count++] = d;
}

/* Read once, at the first CUDA call. Once a slice is visible, whole GPUs are not. */
static void parse_visible(void) {
    cuda_started = true;
    find_gpus();
    const char *setting = getenv("CUDA_VISIBLE_DEVICES");
    if (!setting)
        for (int g = 0; g < gpu_count; g++) offer(&gpus[g]);
    for (char *rest = setting ? strdup(setting) : NULL, *item, *end; (item = strsep(&rest, ","));) {
        long index = strtol(item, &end, 10);
        Device *d = end == item                       ? device_by_uuid(item)
                    : index >= 0 && index < gpu_count ? &gpus[index]
                                                      : NULL;
        if (!d) break;
        offer(d);
    }
    int slices = 0, limit = atoi(getenv("NOGPU_MIG_LIMIT") ?: "1");
    for (int i = 0; i < visible_count; i++)
        if (visible[i]->parent && slices < limit) visible[slices++] = visible[i];
    if (slices) visible_count = slices;
    for (int i = 0; i < visible_count; i++) visible[i]->default_stream.device = i;
}

void find_visible(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, parse_visible);
}

/* One JSON object per line. Called with the lock held. */
void trace(const char *name, Call c) {
    static int fd = -2;
    if (fd == -2) {
        const char *path = getenv("NOGPU_TRACE");
        fd = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644) : -1;
        if (path && fd < 0) perror("nogpu: NOGPU_TRACE");
    }
    if (fd >= 0)
        dprintf(fd,
                "{\"time\":%.6f,\"pid\":%d,\"thread\":%d,\"call\":\"%s\",\"device\":%d,\"stream\":%zu,"
                "\"event\":%zu,\"bytes\":%zu,\"kind\":\"%s\",\"kernel\":\"%.200s\"}\n",
                now / 1e9, getpid(), gettid(), name, c.device, (size_t)c.stream, (size_t)c.event, c.bytes,
                c.kind ?: "", c.kernel ?: "");
}
