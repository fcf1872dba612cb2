/* CUDA IPC for memory. An allocation moves into a file with no name when it is first exported. Whoever
 * maps that file holds a shared lock on it, by which the owner can tell that it is freeing too early. */
#include "nogpu.h"
#include <cuda.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    int pid, file;
    uint64_t serial; /* descriptors are reused, so the file's name has this too */
    size_t bytes;
    unsigned char device[16];
} Handle;
_Static_assert(sizeof(Handle) <= CU_IPC_HANDLE_SIZE, "a handle must fit");

#define IN_CONTEXT                                                                                           \
    DRIVER_CALL;                                                                                             \
    LOCK;                                                                                                    \
    if (!context_is_current) return CUDA_ERROR_INVALID_CONTEXT;                                              \
    if (sticky_error) return (CUresult)sticky_error

static Block *device_block(CUdeviceptr pointer) {
    Block *block = *link_to((void *)pointer);
    return on_host(block) ? NULL : block;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *bytes, CUdeviceptr pointer) {
    IN_CONTEXT;
    Block *block = device_block(pointer);
    if (!block) return CUDA_ERROR_NOT_FOUND;
    if (base) *base = (CUdeviceptr)block->base;
    if (bytes) *bytes = block->bytes;
    return CUDA_SUCCESS;
}

static bool map_shared(Block *block, int file) {
    int flags = MAP_SHARED | MAP_NORESERVE | (block->base ? MAP_FIXED : 0);
    char *base = mmap(block->base, block->bytes, PROT_READ | PROT_WRITE, flags, file, 0);
    return base != MAP_FAILED && !madvise(block->base = base, block->bytes, MADV_DONTFORK);
}

/* Pages of zeros are left out, so that they still cost no RAM. */
static bool move_to_file(Block *block) {
    static uint64_t serial;
    static const char zeros[1 << 16];
    char name[32];
    snprintf(name, sizeof name, "nogpu-%lu-", ++serial);
    int file = memfd_create(name, MFD_CLOEXEC);
    bool ok = file >= 0 && !ftruncate(file, block->bytes);
    for (size_t at = 0; ok && at < block->bytes; at += sizeof zeros) {
        size_t size = block->bytes - at < sizeof zeros ? block->bytes - at : sizeof zeros;
        if (memcmp(block->base + at, zeros, size)) ok = pwrite(file, block->base + at, size, at) == size;
    }
    if (!ok || !map_shared(block, file)) return close(file), false;
    block->owner = getpid(), block->file = file, block->serial = serial;
    return true;
}

/* The handle is of the whole allocation, wherever in it the pointer is. */
CUresult cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr pointer) {
    IN_CONTEXT;
    Block *block = device_block(pointer);
    if (!block || block->type != PLAIN || block->opened) return CUDA_ERROR_INVALID_VALUE;
    if (!block->serial && !move_to_file(block)) return CUDA_ERROR_OUT_OF_MEMORY;
    Handle handle = {block->owner, block->file, block->serial, block->bytes};
    memcpy(handle.device, visible[block->device]->raw_uuid, sizeof handle.device);
    memcpy(memset(out, 0, sizeof *out), &handle, sizeof handle);
    TRACE(block->device, .bytes = block->bytes);
    return CUDA_SUCCESS;
}

static int open_file(Handle handle) {
    char path[64], wanted[64], found[64] = {0};
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.file);
    snprintf(wanted, sizeof wanted, "nogpu-%lu-", handle.serial);
    bool exists = readlink(path, found, sizeof found - 1) > 0 && strstr(found, wanted);
    return exists ? open(path, O_RDWR | O_CLOEXEC) : -1;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *out, CUipcMemHandle raw, unsigned flags) {
    IN_CONTEXT;
    Handle handle;
    memcpy(&handle, &raw, sizeof handle);
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
    if (handle.pid == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    if (memcmp(handle.device, visible[current_device]->raw_uuid, sizeof handle.device))
        return CUDA_ERROR_INVALID_VALUE;
    Block *block = blocks;
    while (block && (block->owner != handle.pid || block->serial != handle.serial)) block = block->next;
    if (!block) {
        Block made = {.bytes = handle.bytes, current_device, .next = blocks, handle.pid, -1, handle.serial};
        int file = open_file(handle);
        if (file < 0) return CUDA_ERROR_INVALID_HANDLE;
        bool mapped = !flock(file, LOCK_SH) && map_shared(&made, file); /* the mapping keeps the lock */
        close(file);
        if (!mapped) return CUDA_ERROR_MAP_FAILED;
        *(block = blocks = malloc(sizeof made)) = made;
    }
    block->opened++;
    *out = (CUdeviceptr)block->base;
    TRACE(current_device, .bytes = block->bytes);
    return CUDA_SUCCESS;
}

static void undefined(const char *what) {
    fprintf(stderr, "nogpu: %s, which CUDA leaves undefined\n", what);
    abort();
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer) {
    IN_CONTEXT;
    Block **at = link_to((void *)pointer), *block = *at;
    if (!block || !block->opened || block->base != (char *)pointer) return CUDA_ERROR_INVALID_VALUE;
    TRACE(block->device, .bytes = block->bytes);
    if (--block->opened) return CUDA_SUCCESS;
    if (last_use(block->base, block->bytes) > now) undefined("memory was unmapped with work queued on it");
    *at = block->next;
    munmap(block->base, block->bytes);
    free(block);
    return CUDA_SUCCESS;
}

void end_export(Block *block) {
    if (!block->serial) return;
    if (flock(block->file, LOCK_EX | LOCK_NB)) undefined("memory was freed while another process mapped it");
    close(block->file);
}
