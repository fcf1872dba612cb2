/* Stand-in for the CUDA runtime API (libcudart.so.13). */
#include "nogpu.h"
#include <cuda.h>
#include <sys/mman.h>

__thread int current_device;
__thread bool context_is_current;
static __thread cudaError_t last_error;

cudaError_t fail(cudaError_t error) { return error ? last_error = error : cudaSuccess; }

cudaError_t check_device(int device) {
    find_visible();
    return !visible_count                          ? cudaErrorNoDevice
           : device < 0 || device >= visible_count ? cudaErrorInvalidDevice
                                                   : cudaSuccess;
}

cudaError_t use_device(void) {
    if (check_device(current_device)) return check_device(current_device);
    Device *d = visible[current_device];
    if (!d->has_context) {
        d->has_context = true;
        charge(d, CONTEXT_BYTES);
        trace("context", (Call){current_device, .bytes = CONTEXT_BYTES});
    }
    context_is_current = true;
    return sticky_error;
}

/* Errors */

cudaError_t cudaPeekAtLastError(void) { return sticky_error ?: last_error; }
cudaError_t cudaGetLastError(void) {
    cudaError_t e = cudaPeekAtLastError();
    last_error = cudaSuccess;
    return e;
}

#define ERRORS(X)                                                                                            \
    X(cudaSuccess, "no error")                                                                               \
    X(cudaErrorInvalidValue, "invalid argument")                                                             \
    X(cudaErrorMemoryAllocation, "out of memory")                                                            \
    X(cudaErrorInitializationError, "initialization error")                                                  \
    X(cudaErrorNoDevice, "no CUDA-capable device is detected")                                               \
    X(cudaErrorInvalidDevice, "invalid device ordinal")                                                      \
    X(cudaErrorInvalidResourceHandle, "invalid resource handle")                                             \
    X(cudaErrorNotReady, "device not ready")                                                                 \
    X(cudaErrorAssert, "device-side assert triggered")                                                       \
    X(cudaErrorHostMemoryAlreadyRegistered, "part or all of the requested memory range is already mapped")   \
    X(cudaErrorHostMemoryNotRegistered, "pointer does not correspond to a registered memory region")         \
    X(cudaErrorNotSupported, "operation not supported")                                                      \
    X(cudaErrorIllegalState, "the operation cannot be performed in the present state")                       \
    X(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing")                 \
    X(cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture")          \
    X(cudaErrorStreamCaptureMerge, "operation would result in a merge of separate capture sequences")        \
    X(cudaErrorStreamCaptureUnmatched, "capture was not ended in the same stream as it began")               \
    X(cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work")                                  \
    X(cudaErrorStreamCaptureIsolation, "dependency created on uncaptured work in another stream")            \
    X(cudaErrorStreamCaptureImplicit,                                                                        \
      "operation would make the legacy stream depend on a capturing blocking stream")                        \
    X(cudaErrorCapturedEvent, "operation not permitted on an event last recorded in a capturing stream")     \
    X(cudaErrorStreamCaptureWrongThread,                                                                     \
      "attempt to terminate a thread-local capture sequence from another thread")
#define NAME(code, text) e == code ? #code:
#define TEXT(code, text) e == code ? text:
const char *cudaGetErrorName(cudaError_t e) { return ERRORS(NAME) "cudaErrorUnknown"; }
const char *cudaGetErrorString(cudaError_t e) { return ERRORS(TEXT) "unknown error"; }

/* Devices */

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int *count) {
    RUNTIME_CALL(__func__);
    find_visible();
    *count = visible_count;
    return fail(check_device(0));
}
cudaError_t cudaGetDevice(int *device) {
    RUNTIME_CALL(__func__);
    *device = current_device;
    return fail(check_device(0));
}
cudaError_t cudaSetDevice(int device) {
    RUNTIME_CALL(__func__);
    TRY(check_device(device));
    LOCK;
    current_device = device;
    use_device();
    return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    RUNTIME_CALL(__func__);
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}
cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    RUNTIME_CALL(__func__);
    return fail(check_device(peer));
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    RUNTIME_CALL(__func__);
    TRY(check_device(device) ?: check_device(peer));
    *can = device != peer && !visible[device]->parent;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int length, int device) {
    RUNTIME_CALL(__func__);
    TRY(check_device(device));
    snprintf(id, length, "0000:%02X:00.0", visible[device]->gpu + 1);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
    RUNTIME_CALL(__func__);
    TRY(check_device(device));
    Device *d = visible[device];
    *p = (struct cudaDeviceProp){.major = 8,
                                 .minor = 0,
                                 .totalGlobalMem = d->total,
                                 .multiProcessorCount = d->sms,
                                 .pciBusID = d->gpu + 1,
                                 .warpSize = 32,
                                 .maxThreadsPerBlock = 1024,
                                 .maxThreadsDim = {1024, 1024, 64},
                                 .maxGridSize = {INT32_MAX, 65535, 65535},
                                 .maxThreadsPerMultiProcessor = 2048,
                                 .maxBlocksPerMultiProcessor = 32,
                                 .sharedMemPerBlock = 48 << 10,
                                 .sharedMemPerBlockOptin = 163 << 10,
                                 .sharedMemPerMultiprocessor = 164 << 10,
                                 .regsPerBlock = 65536,
                                 .regsPerMultiprocessor = 65536,
                                 .l2CacheSize = 40 << 20,
                                 .memoryBusWidth = 5120,
                                 .concurrentKernels = 1,
                                 .unifiedAddressing = 1,
                                 .streamPrioritiesSupported = 1,
                                 .canMapHostMemory = 1};
    strcpy(p->name, d->name);
    memcpy(&p->uuid, d->raw_uuid, sizeof p->uuid);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    RUNTIME_CALL(__func__);
    struct cudaDeviceProp p;
    TRY(cudaGetDeviceProperties(&p, device));
    switch (attribute) {
#define ATTR(name, field)                                                                                    \
    case cudaDevAttr##name: *value = field; break;
        ATTR(ComputeCapabilityMajor, p.major)
        ATTR(ComputeCapabilityMinor, p.minor) ATTR(WarpSize, p.warpSize)
            ATTR(MultiProcessorCount, p.multiProcessorCount) ATTR(MaxThreadsPerBlock, p.maxThreadsPerBlock)
                ATTR(MaxGridDimX, p.maxGridSize[0]) ATTR(MaxGridDimY, p.maxGridSize[1])
                    ATTR(MaxGridDimZ, p.maxGridSize[2])
                        ATTR(MaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor)
                            ATTR(PciBusId, p.pciBusID) ATTR(MaxSharedMemoryPerBlock, p.sharedMemPerBlock)
                                ATTR(MaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin)
                                    ATTR(UnifiedAddressing, 1) ATTR(ConcurrentKernels, 1)
                                        ATTR(MemoryPoolsSupported, 1)
                                        ATTR(ClockRate, 1000000) /* kHz: a cycle is 1 ns */
            default : *value = 0;
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    ENTER;
    TRACE(current_device);
    TRY(check_device_wait(current_device));
    wait_until(device_ready(current_device));
    trim_pool(current_device);
    return fail(sticky_error);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    return (cudaError_t)cuGetProcAddress(symbol, function, version, flags,
                                         (CUdriverProcAddressQueryResult *)status);
}

/* Streams and events. Handles are pointers to their structs; streams are never freed. */

Stream *stream_of(cudaStream_t handle) {
    static __thread Stream *per_thread[MAX_VISIBLE];
    if (!handle || handle == cudaStreamLegacy) return &visible[current_device]->default_stream;
    if (handle != cudaStreamPerThread) return (Stream *)handle;
    return per_thread[current_device] = per_thread[current_device] ?: new_stream(current_device, 0, 0);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority) {
    ENTER;
    *out = (cudaStream_t)new_stream(current_device, flags, priority);
    TRACE(current_device, *out);
    return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *out, unsigned flags) {
    return cudaStreamCreateWithPriority(out, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t *out) { return cudaStreamCreateWithPriority(out, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t s) {
    ENTER;
    TRACE(stream_of(s)->device, s);
    return cudaSuccess;
}
cudaError_t cudaStreamGetPriority(cudaStream_t s, int *out) {
    ENTER;
    *out = stream_of(s)->priority;
    return cudaSuccess;
}
cudaError_t cudaStreamGetFlags(cudaStream_t s, unsigned *out) {
    ENTER;
    *out = stream_of(s)->flags;
    return cudaSuccess;
}
cudaError_t cudaStreamGetDevice(cudaStream_t s, int *out) {
    ENTER;
    *out = stream_of(s)->device;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t s) {
    ENTER;
    TRACE(stream_of(s)->device, s);
    TRY(check_stream_wait(stream_of(s)));
    return stream_ready(stream_of(s)) > now ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t s) {
    ENTER;
    TRACE(stream_of(s)->device, s);
    TRY(check_stream_wait(stream_of(s)));
    wait_until(stream_ready(stream_of(s)));
    trim_pool(stream_of(s)->device);
    return fail(sticky_error);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t e, unsigned flags) {
    ENTER;
    Stream *stream = stream_of(s);
    TRACE(stream->device, s, e);
    TRY(check_stream_use(stream));
    if (flags) return fail(cudaErrorNotSupported); /* an event node in a graph */
    if (stream->place.capture || ((Event *)e)->place.capture) return fail(capture_wait(stream, (Event *)e));
    stream->busy_until = later(stream_ready(stream), ((Event *)e)->done); /* ordered like any other work */
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags) {
    ENTER;
    Event *event = malloc(sizeof *event);
    *event = (Event){current_device, flags};
    *out = (cudaEvent_t)event;
    return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t *out) { return cudaEventCreateWithFlags(out, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t e) {
    ENTER;
    free(e);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) {
    ENTER;
    Stream *stream = stream_of(s);
    if (stream->device != ((Event *)e)->device) return fail(cudaErrorInvalidResourceHandle);
    TRACE(stream->device, s, e);
    TRY(check_stream_use(stream));
    ((Event *)e)->place = stream->place;
    ((Event *)e)->done = stream->place.capture ? 0 : (stream->busy_until = stream_ready(stream));
    return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned flags) {
    return flags ? fail(cudaErrorNotSupported) : cudaEventRecord(e, s);
}

cudaError_t cudaEventQuery(cudaEvent_t e) {
    ENTER;
    TRACE(((Event *)e)->device, .event = e);
    TRY(check_event_wait((Event *)e));
    return ((Event *)e)->done > now ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t e) {
    ENTER;
    TRACE(((Event *)e)->device, .event = e);
    TRY(check_event_wait((Event *)e));
    int device = ((Event *)e)->device;
    wait_until(((Event *)e)->done);
    trim_pool(device);
    return fail(sticky_error);
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    ENTER;
    Event *a = (Event *)start, *b = (Event *)end;
    if (!a->done || !b->done || a->device != b->device || (a->flags | b->flags) & cudaEventDisableTiming)
        return fail(cudaErrorInvalidResourceHandle);
    if (a->done > now || b->done > now) return cudaErrorNotReady;
    *ms = (b->done - a->done) / 1e6;
    return cudaSuccess;
}

/* Memory. Device and pinned memory are anonymous mappings, committed only when written. */

Block *blocks;

Block **link_to(const void *p) {
    Block **at = &blocks;
    while (*at && (uintptr_t)p - (uintptr_t)(*at)->base >= (*at)->bytes) at = &(*at)->next;
    return at;
}

Block *block_within(const void *base, size_t bytes) {
    Block *b = blocks;
    while (b && (b->base >= (char *)base + bytes || b->base + b->bytes <= (char *)base)) b = b->next;
    return b;
}

Block *new_block(int device, size_t bytes, Memory type) {
    Device *d = visible[device];
    bool charged = type == PLAIN || type == POOLED;
    if (charged && bytes > d->total - used(d)) return NULL;
    char *base =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) return NULL;
    if (charged) charge(d, bytes);
    Block *block = malloc(sizeof *block);
    *block = (Block){base, bytes, device, type, blocks};
    return blocks = block;
}

static cudaError_t allocate(const char *call, void **out, size_t bytes, Memory type) {
    ENTER_AS(call);
    *out = NULL;
    TRY(check_unsafe_call());
    if (!bytes) return cudaSuccess;
    Block *block = new_block(current_device, bytes, type);
    if (!block) return fail(cudaErrorMemoryAllocation);
    *out = block->base;
    trace(call, (Call){current_device, .bytes = bytes});
    return cudaSuccess;
}

/* Freeing waits for the whole device, as the real call may. */
static cudaError_t release(const char *call, void *p) {
    ENTER_AS(call);
    if (!p) return cudaSuccess;
    TRY(check_unsafe_call());
    Block **at = link_to(p), *block = *at;
    if (!block || block->base != p || block->opened || block->type == REGISTERED || block->type == MAPPED)
        return fail(cudaErrorInvalidValue);
    if (block->type == POOLED) return fail(return_to_pool(block, now));
    *at = block->next;
    trace(call, (Call){block->device, .bytes = block->bytes});
    wait_until(device_ready(block->device));
    wait_until(last_use(block->base, block->bytes));
    if (block->type == PLAIN) charge(visible[block->device], -block->bytes);
    end_export(block);
    munmap(block->base, block->bytes);
    free(block);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **out, size_t bytes) { return allocate(__func__, out, bytes, PLAIN); }
cudaError_t cudaHostAlloc(void **out, size_t bytes, unsigned flags) {
    return allocate(__func__, out, bytes, PINNED);
}
cudaError_t cudaMallocHost(void **out, size_t bytes) { return allocate(__func__, out, bytes, PINNED); }
cudaError_t cudaMallocManaged(void **out, size_t bytes, unsigned flags) {
    return allocate(__func__, out, bytes, MANAGED);
}
cudaError_t cudaFree(void *p) { return release(__func__, p); }
cudaError_t cudaFreeHost(void *p) { return release(__func__, p); }

cudaError_t cudaHostRegister(void *p, size_t bytes, unsigned flags) {
    ENTER;
    if (!p || !bytes) return fail(cudaErrorInvalidValue);
    Block *b = block_within(p, bytes);
    if (b) return fail(b->type == REGISTERED ? cudaErrorHostMemoryAlreadyRegistered : cudaErrorInvalidValue);
    Block block = {p, bytes, current_device, REGISTERED, blocks};
    *(blocks = malloc(sizeof block)) = block;
    TRACE(current_device, .bytes = bytes);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *p) {
    ENTER;
    Block **at = link_to(p), *block = *at;
    if (!block || block->type != REGISTERED) return fail(cudaErrorHostMemoryNotRegistered);
    if (block->base != p) return fail(cudaErrorInvalidValue);
    *at = block->next;
    TRACE(block->device, .bytes = block->bytes);
    wait_until(last_use(block->base, block->bytes));
    free(block);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    ENTER;
    *total = visible[current_device]->total;
    *available = *total - used(visible[current_device]);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *a, const void *p) {
    RUNTIME_CALL(__func__);
    LOCK;
    Block *b = *link_to(p);
    *a = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
    if (!b) return cudaSuccess;
    enum cudaMemoryType type = on_host(b)           ? cudaMemoryTypeHost
                               : b->type == MANAGED ? cudaMemoryTypeManaged
                                                    : cudaMemoryTypeDevice;
    *a = (struct cudaPointerAttributes){type, b->device, (void *)p,
                                        type == cudaMemoryTypeDevice ? NULL : (void *)p};
    return cudaSuccess;
}

static Time launch_time(void) { return atof(getenv("NOGPU_LAUNCH_US") ?: "0") * 1000; }

/* The direction comes from the pointers. A copy that touches pageable memory blocks the host. */
static cudaError_t copy(const char *call, void *dst, const void *src, size_t bytes, cudaStream_t s,
                        bool async) {
    ENTER_AS(call);
    Block *to = *link_to(dst), *from = *link_to(src);
    bool to_device = !on_host(to), from_device = !on_host(from);
    const char *kind = !from_device                 ? (to_device ? "H2D" : "H2H")
                       : !to_device                 ? "D2H"
                       : to->device == from->device ? "D2D"
                                                    : "P2P";
    Stream *stream = stream_of(s);
    trace(call, (Call){stream->device, s, .bytes = bytes, .kind = kind});
    TRY(check_stream_use(stream));
    submit(stream, (Work){COPY, dst, src, bytes}, launch_time());
    if (stream->place.capture) return cudaSuccess;
    if (!to || !from || !(async || (to_device && from_device))) wait_until(stream->busy_until);
    return fail(sticky_error);
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t bytes, enum cudaMemcpyKind kind) {
    return copy(__func__, dst, src, bytes, NULL, false);
}
cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t s) {
    return copy(__func__, dst, src, bytes, s, true);
}
cudaError_t cudaMemcpyPeerAsync(void *dst, int to, const void *src, int from, size_t bytes, cudaStream_t s) {
    return copy(__func__, dst, src, bytes, s, true);
}
cudaError_t cudaMemcpy2DAsync(void *dst, size_t dst_pitch, const void *src, size_t src_pitch, size_t width,
                              size_t height, enum cudaMemcpyKind kind, cudaStream_t s) {
    for (size_t row = 0; row < height; row++)
        TRY(copy(__func__, (char *)dst + row * dst_pitch, (const char *)src + row * src_pitch, width, s,
                 true));
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *dst, int value, size_t bytes, cudaStream_t s) {
    ENTER;
    TRACE(stream_of(s)->device, s, .bytes = bytes);
    TRY(check_stream_use(stream_of(s)));
    submit(stream_of(s), (Work){FILL, dst, .bytes = bytes, .value = value}, launch_time());
    return cudaSuccess;
}
cudaError_t cudaMemset(void *dst, int value, size_t bytes) {
    return cudaMemsetAsync(dst, value, bytes, NULL);
}

/* Kernels take time and compute nothing. Three of PyTorch's are recognised by name:
 * torch.cuda._sleep(cycles), torch._assert_async(bool_tensor), and the fill by which 2.11 zeroes. */

static Work zeroing(const char *kernel, void **args) { /* the arguments are a count, a value and a pointer */
    static const struct {
        const char *mangled;
        size_t bytes;
    } TYPES[] = {
        {"bE", 1}, {"hE", 1}, {"aE", 1}, {"sE", 2}, {"iE", 4}, {"lE", 8}, {"fE", 4}, {"dE", 8},
        {"N3c104HalfE", 2}, {"N3c108BFloat16E", 2}, {"N3c107complexIfE", 8}, {"N3c107complexIdE", 16}, {0},
    };
    static const char zeros[16];
    const char *type = strstr(kernel, "11FillFunctorI");
    if (!type || !(strstr(kernel, "vectorized_elementwise") || strstr(kernel, "unrolled_elementwise")))
        return (Work){DELAY};
    type += strlen("11FillFunctorI");
    for (int t = 0; TYPES[t].mangled; t++)
        if (strstr(type, TYPES[t].mangled) == type && !memcmp(args[1], zeros, TYPES[t].bytes))
            return (Work){FILL, *(void **)args[2], .bytes = *(int *)args[0] * TYPES[t].bytes};
    return (Work){DELAY};
}

cudaError_t launch(const char *call, const char *kernel, void **args, cudaStream_t s) {
    ENTER_AS(call);
    Stream *stream = stream_of(s);
    if (stream->device != current_device) return fail(cudaErrorInvalidResourceHandle);
    trace(call, (Call){stream->device, s, .kind = "kernel", .kernel = kernel});
    TRY(check_stream_use(stream));
    Work work = zeroing(kernel, args);
    if (strstr(kernel, "_assert_async_cuda_kernelIb")) work = (Work){ASSERT, .src = *(void **)args[0]};
    submit(stream, work, strstr(kernel, "11spin_kernelEl") ? *(int64_t *)args[0] : launch_time());
    return cudaSuccess;
}

#define KERNEL_SLOTS (1 << 18)
static struct Kernel {
    const void *function;
    const char *name;
} kernels[KERNEL_SLOTS];

static struct Kernel *kernel_slot(const void *function) {
    size_t i = (uintptr_t)function / 16 % KERNEL_SLOTS;
    while (kernels[i].function && kernels[i].function != function) i = (i + 1) % KERNEL_SLOTS;
    return &kernels[i];
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **args, size_t shared,
                             cudaStream_t s) {
    return launch(__func__, kernel_slot(function)->name ?: "?", args, s);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *function, void **args) {
    return cudaLaunchKernel(function, c->gridDim, c->blockDim, args, c->dynamicSmemBytes, c->stream);
}
cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute, int value) {
    RUNTIME_CALL(__func__);
    return cudaSuccess;
}
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *a, const void *function) {
    RUNTIME_CALL(__func__);
    *a = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 80, .binaryVersion = 80};
    return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *n, const void *function, int block,
                                                          size_t shared) {
    RUNTIME_CALL(__func__);
    *n = 2;
    return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *n, const void *function, int block,
                                                                   size_t shared, unsigned flags) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(n, function, block, shared);
}

/* What nvcc's generated host code calls; declared in crt/host_runtime.h and crt/device_functions.h. */

static __thread struct {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
} pushed;

void **__cudaRegisterFatBinary(void *image) {
    static void *handle;
    return &handle;
}
void __cudaRegisterFatBinaryEnd(void **handle) {}
void __cudaUnregisterFatBinary(void **handle) {}
char __cudaInitModule(void **handle) { return 1; }
void __cudaRegisterVar(void **handle, ...) {}
void __cudaRegisterFunction(void **handle, const char *function, char *device_function, const char *name,
                            ...) {
    *kernel_slot(function) = (struct Kernel){function, name};
}
cudaError_t __cudaGetKernel(cudaKernel_t *out, const void *function) {
    *out = (cudaKernel_t)function;
    return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **args, size_t shared,
                               cudaStream_t s) {
    return cudaLaunchKernel(kernel, grid, block, args, shared, s);
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t s) {
    pushed.grid = grid, pushed.block = block, pushed.shared = shared, pushed.stream = s;
    return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *s) {
    *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *s = pushed.stream;
    return cudaSuccess;
}

/* `run` points every other function in the runtime and driver headers here. */
int nogpu_missing(const char *name) {
    RUNTIME_CALL(name);
    /* NVIDIA's closed libraries probe for this one, and report it themselves if they need it. */
    if (strcmp(name, "cuGetExportTable")) fprintf(stderr, "nogpu: %s is not implemented\n", name);
    return strncmp(name, "cuda", 4) ? cudaErrorNotSupported : fail(cudaErrorNotSupported);
}
