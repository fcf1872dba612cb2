/* Virtual memory management, on which torch's expandable segments are built. A handle only holds a charge
 * on its device: the bytes live in the mapping, so they do not follow the handle to another address. */
#include "nogpu.h"
#include <cuda.h>
#include <sys/mman.h>

#define GRANULE (2 * MIB)

typedef struct Physical {
    size_t bytes;
    int device, references; /* the handle and each mapping */
} Physical;

static void *inaccessible(void *at, size_t bytes) {
    return mmap(at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1,
                0);
}

static void let_go(Physical *p) {
    if (--p->references) return;
    charge(visible[p->device], -p->bytes);
    free(p);
}

CUresult cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    DRIVER_CALL;
    *out = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *out, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    DRIVER_CALL;
    if (!bytes || bytes % GRANULE) return CUDA_ERROR_INVALID_VALUE;
    if (alignment < GRANULE) alignment = GRANULE;
    char *base = inaccessible(NULL, bytes + alignment);
    if (base == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    size_t head = -(uintptr_t)base % alignment;
    munmap(base, head);
    munmap(base + head + bytes, alignment - head);
    *out = (CUdeviceptr)base + head;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr base, size_t bytes) {
    DRIVER_CALL;
    LOCK;
    if (block_within((void *)base, bytes) || munmap((void *)base, bytes)) return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t bytes, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    DRIVER_CALL;
    LOCK;
    int device = properties->location.id;
    if (sticky_error) return (CUresult)sticky_error;
    if (properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (device < 0 || device >= visible_count) return CUDA_ERROR_INVALID_DEVICE;
    if (!bytes || bytes % GRANULE) return CUDA_ERROR_INVALID_VALUE;
    if (bytes > visible[device]->total - used(visible[device])) return CUDA_ERROR_OUT_OF_MEMORY;
    charge(visible[device], bytes);
    Physical *p = malloc(sizeof *p);
    *p = (Physical){bytes, device, 1};
    *out = (CUmemGenericAllocationHandle)p;
    TRACE(device, .bytes = bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    DRIVER_CALL;
    LOCK;
    Physical *p = (Physical *)handle;
    TRACE(p->device, .bytes = p->bytes);
    let_go(p);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr base, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    DRIVER_CALL;
    LOCK;
    Physical *p = (Physical *)handle;
    if (offset || bytes != p->bytes || base % GRANULE || block_within((void *)base, bytes))
        return CUDA_ERROR_INVALID_VALUE;
    p->references++;
    Block block = {(char *)base, bytes, p->device, MAPPED, blocks, .physical = p};
    *(blocks = malloc(sizeof block)) = block;
    return CUDA_SUCCESS;
}

static bool all_mapped(CUdeviceptr at, size_t bytes) {
    for (CUdeviceptr end = at + bytes; at != end;) {
        Block *b = *link_to((void *)at);
        if (!b || b->type != MAPPED || b->base != (char *)at || b->bytes > end - at) return false;
        at += b->bytes;
    }
    return true;
}

CUresult cuMemSetAccess(CUdeviceptr base, size_t bytes, const CUmemAccessDesc *access, size_t count) {
    DRIVER_CALL;
    LOCK;
    if (!all_mapped(base, bytes)) return CUDA_ERROR_INVALID_VALUE;
    return mprotect((void *)base, bytes, PROT_READ | PROT_WRITE) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

/* It waits for the copies queued on this memory, and not for the whole device. */
CUresult cuMemUnmap(CUdeviceptr base, size_t bytes) {
    DRIVER_CALL;
    LOCK;
    wait_until(last_use((void *)base, bytes));
    if (!all_mapped(base, bytes)) return CUDA_ERROR_INVALID_VALUE;
    for (Block *block; (block = block_within((void *)base, bytes)); free(block)) {
        *link_to(block->base) = block->next;
        let_go(block->physical);
    }
    inaccessible((void *)base, bytes);
    return CUDA_SUCCESS;
}
