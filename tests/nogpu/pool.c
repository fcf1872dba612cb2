/* Each device's default memory pool, behind cudaMallocAsync. An allocation is a block of its own. Once
 * freed it stays reserved, and serves a request of about its size that is ordered after the free. */
#include "nogpu.h"
#include <sys/mman.h>

typedef struct {
    uint64_t threshold, used, used_peak, reserved, reserved_peak;
} Pool;
static Pool pools[MAX_VISIBLE];

/* A graph may use at any launch what was allocated or freed in its capture. */
static bool is_idle(Block *b, int device) {
    return b->type == POOLED && b->device == device && !b->requested && !(b->captured && graph_count);
}

static void trim(int device, uint64_t keep) {
    for (Block **at = &blocks, *b; pools[device].reserved > keep && (b = *at);) {
        if (!is_idle(b, device) || b->freed_at > now || last_use(b->base, b->bytes) > now) {
            at = &b->next;
            continue;
        }
        *at = b->next;
        pools[device].reserved -= b->bytes;
        charge(visible[device], -b->bytes);
        munmap(b->base, b->bytes);
        free(b);
    }
}

void trim_pool(int device) { trim(device, pools[device].threshold); }

static Block *reuse(Stream *s, size_t bytes) {
    Time ready = stream_ready(s);
    Block *best = NULL;
    for (Block *b = blocks; b && !s->place.capture; b = b->next)
        if (is_idle(b, s->device) && b->freed_at <= ready && bytes <= b->bytes && b->bytes / 2 <= bytes &&
            (!best || b->bytes < best->bytes))
            best = b;
    return best;
}

/* Short of memory, the host waits for the frees that are queued. CUDA would make the stream wait. */
static Block *grow(int device, size_t bytes) {
    Block *block = new_block(device, bytes, POOLED);
    if (!block) {
        Time last = now;
        for (Block *b = blocks; b; b = b->next)
            if (is_idle(b, device)) last = later(last, b->freed_at);
        wait_until(last);
        trim(device, 0);
        block = new_block(device, bytes, POOLED);
    }
    if (block) pools[device].reserved += bytes;
    return block;
}

cudaError_t cudaMallocAsync(void **out, size_t bytes, cudaStream_t handle) {
    ENTER;
    Stream *s = stream_of(handle);
    Pool *pool = &pools[s->device];
    *out = NULL;
    TRY(check_stream_use(s));
    if (!bytes) return cudaSuccess;
    Block *block = reuse(s, bytes) ?: grow(s->device, bytes);
    if (!block) return fail(cudaErrorMemoryAllocation);
    block->requested = bytes, block->captured = s->place.capture;
    pool->used += bytes;
    if (pool->used_peak < pool->used) pool->used_peak = pool->used;
    if (pool->reserved_peak < pool->reserved) pool->reserved_peak = pool->reserved;
    submit(s, (Work){DELAY}, 0);
    TRACE(s->device, handle, .bytes = bytes);
    *out = block->base;
    return cudaSuccess;
}

cudaError_t return_to_pool(Block *block, Time time) {
    if (!block->requested) return cudaErrorInvalidValue;
    pools[block->device].used -= block->requested;
    block->requested = 0, block->freed_at = time;
    return cudaSuccess;
}

cudaError_t cudaFreeAsync(void *p, cudaStream_t handle) {
    ENTER;
    Stream *s = stream_of(handle);
    Block *block = *link_to(p);
    TRY(check_stream_use(s));
    if (!p) return cudaSuccess;
    if (!block || block->base != p || block->type != POOLED) return fail(cudaErrorInvalidValue);
    TRACE(s->device, handle, .bytes = block->requested);
    block->captured |= s->place.capture != 0;
    submit(s, (Work){DELAY}, 0);
    return fail(return_to_pool(block, s->busy_until));
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *out, int device) {
    RUNTIME_CALL(__func__);
    TRY(check_device(device));
    *out = (cudaMemPool_t)&pools[device];
    return cudaSuccess;
}
cudaError_t cudaDeviceGetMemPool(cudaMemPool_t *out, int device) {
    return cudaDeviceGetDefaultMemPool(out, device);
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep) {
    ENTER;
    TRACE((Pool *)pool - pools);
    trim((Pool *)pool - pools, keep);
    return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t handle, enum cudaMemPoolAttr attribute, void *out) {
    ENTER;
    Pool *pool = (Pool *)handle;
    switch (attribute) {
    case cudaMemPoolAttrReleaseThreshold: *(uint64_t *)out = pool->threshold; break;
    case cudaMemPoolAttrUsedMemCurrent: *(uint64_t *)out = pool->used; break;
    case cudaMemPoolAttrUsedMemHigh: *(uint64_t *)out = pool->used_peak; break;
    case cudaMemPoolAttrReservedMemCurrent: *(uint64_t *)out = pool->reserved; break;
    case cudaMemPoolAttrReservedMemHigh: *(uint64_t *)out = pool->reserved_peak; break;
    default: *(int *)out = 1; /* every kind of reuse is always allowed */
    }
    return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t handle, enum cudaMemPoolAttr attribute, void *value) {
    ENTER;
    Pool *pool = (Pool *)handle;
    if (attribute == cudaMemPoolAttrReleaseThreshold) pool->threshold = *(uint64_t *)value;
    if (attribute == cudaMemPoolAttrUsedMemHigh) pool->used_peak = pool->used;
    if (attribute == cudaMemPoolAttrReservedMemHigh) pool->reserved_peak = pool->reserved;
    return cudaSuccess;
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const struct cudaMemAccessDesc *access, size_t count) {
    ENTER;
    return cudaSuccess;
}

/* What graphs allocate is counted in the pool. */
cudaError_t cudaDeviceGetGraphMemAttribute(int device, enum cudaGraphMemAttributeType attribute, void *out) {
    ENTER;
    *(uint64_t *)out = 0;
    return cudaSuccess;
}
cudaError_t cudaDeviceSetGraphMemAttribute(int device, enum cudaGraphMemAttributeType attribute,
                                           void *value) {
    ENTER;
    return cudaSuccess;
}
