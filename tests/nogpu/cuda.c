/* Stand-in for the few driver API calls (libcuda.so.1) that PyTorch, CuPy and cuda-bindings make.
 * The error codes and device attributes used here have the same numbers in both APIs. */
#include "nogpu.h"
#include <cuda.h>
#include <dlfcn.h>

#define OK CUDA_SUCCESS

CUresult cuGetProcAddress(const char *symbol, void **out, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    char v2[128];
    snprintf(v2, sizeof v2, "%s_v2", symbol);
    *out = dlsym(RTLD_DEFAULT, v2) ?: dlsym(RTLD_DEFAULT, symbol);
    if (status) *status = *out ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return OK;
}

CUresult cuInit(unsigned flags) {
    DRIVER_CALL;
    find_visible();
    return visible_count ? OK : CUDA_ERROR_NO_DEVICE;
}
CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return OK;
}
CUresult cuGetErrorName(CUresult e, const char **out) {
    *out = cudaGetErrorName((cudaError_t)e);
    return OK;
}
CUresult cuGetErrorString(CUresult e, const char **out) {
    *out = cudaGetErrorString((cudaError_t)e);
    return OK;
}
CUresult cuLogsRegisterCallback(CUlogsCallback callback, void *data, CUlogsCallbackHandle *out) { return OK; }
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle handle) { return OK; }

CUresult cuDeviceGet(CUdevice *out, int ordinal) {
    DRIVER_CALL;
    find_visible();
    *out = ordinal;
    return ordinal >= 0 && ordinal < visible_count ? OK : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    DRIVER_CALL;
    if (attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) return *value = 1, OK;
    return (CUresult)cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, device);
}

/* A device has one context, whose handle is the address of its entry in `visible`. */

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    DRIVER_CALL;
    if (cuDeviceGet(&device, device)) return CUDA_ERROR_INVALID_DEVICE;
    *flags = 0, *active = visible[device]->has_context;
    return OK;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) {
    DRIVER_CALL;
    *out = (CUcontext)&visible[device];
    return cuDeviceGet(&device, device);
}
CUresult cuCtxGetCurrent(CUcontext *out) {
    DRIVER_CALL;
    *out = context_is_current ? (CUcontext)&visible[current_device] : NULL;
    return OK;
}
CUresult cuCtxSetCurrent(CUcontext context) {
    DRIVER_CALL;
    context_is_current = false;
    return context ? (CUresult)cudaSetDevice((Device **)context - visible) : OK;
}

static __thread CUcontext pushed[16];
static __thread int depth;

CUresult cuCtxPushCurrent(CUcontext context) {
    DRIVER_CALL;
    if (!context || depth == sizeof pushed / sizeof *pushed) return CUDA_ERROR_INVALID_VALUE;
    cuCtxGetCurrent(&pushed[depth++]);
    return cuCtxSetCurrent(context);
}
CUresult cuCtxPopCurrent(CUcontext *out) {
    DRIVER_CALL;
    if (!context_is_current) return CUDA_ERROR_INVALID_CONTEXT;
    if (out) cuCtxGetCurrent(out);
    CUcontext below = depth ? pushed[--depth] : NULL;
    if (!below) current_device = 0; /* as the runtime says of a thread with no context */
    return cuCtxSetCurrent(below);
}

CUresult cuStreamCreate(CUstream *out, unsigned flags) {
    DRIVER_CALL;
    return (CUresult)cudaStreamCreateWithFlags(out, flags);
}
CUresult cuStreamDestroy(CUstream stream) {
    DRIVER_CALL;
    return (CUresult)cudaStreamDestroy(stream);
}

/* Run-time compiled kernels. A function's handle is its name. */

CUresult cuModuleLoadData(CUmodule *out, const void *image) {
    DRIVER_CALL;
    *out = (CUmodule)1;
    return OK;
}
CUresult cuModuleUnload(CUmodule module) {
    DRIVER_CALL;
    return OK;
}
CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
    DRIVER_CALL;
    *out = (CUfunction)strdup(name);
    return OK;
}
CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **args, void **extra) {
    return (CUresult)launch(__func__, (const char *)f, args, stream);
}

/* Green contexts hand out ordinary streams; SM counts are reported but limit nothing. */

CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource *out, CUdevResourceType type) {
    DRIVER_CALL;
    if (cuDeviceGet(&device, device)) return CUDA_ERROR_INVALID_DEVICE;
    *out = (CUdevResource){.type = type, .sm.smCount = visible[device]->sms};
    return type == CU_DEV_RESOURCE_TYPE_SM ? OK : CUDA_ERROR_INVALID_RESOURCE_TYPE;
}
CUresult cuDevSmResourceSplitByCount(CUdevResource *out, unsigned *groups, const CUdevResource *in,
                                     CUdevResource *rest, unsigned flags, unsigned count) {
    DRIVER_CALL;
    if (!count || count > in->sm.smCount) return CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION;
    if (!out || *groups > in->sm.smCount / count) *groups = in->sm.smCount / count;
    for (unsigned i = 0; out && i < *groups; i++)
        out[i] = (CUdevResource){.type = in->type, .sm.smCount = count};
    if (rest) *rest = (CUdevResource){.type = in->type, .sm.smCount = in->sm.smCount - *groups * count};
    return OK;
}
CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *out, CUdevResource *resources, unsigned n) {
    DRIVER_CALL;
    *out = (CUdevResourceDesc)1;
    return OK;
}
CUresult cuGreenCtxCreate(CUgreenCtx *out, CUdevResourceDesc desc, CUdevice device, unsigned flags) {
    DRIVER_CALL;
    return cuDevicePrimaryCtxRetain((CUcontext *)out, device);
}
CUresult cuGreenCtxDestroy(CUgreenCtx green) {
    DRIVER_CALL;
    return OK;
}
CUresult cuCtxFromGreenCtx(CUcontext *out, CUgreenCtx green) {
    DRIVER_CALL;
    *out = (CUcontext)green;
    return OK;
}
CUresult cuGreenCtxStreamCreate(CUstream *out, CUgreenCtx green, unsigned flags, int priority) {
    DRIVER_CALL;
    LOCK;
    int device = (Device **)green - visible;
    *out = (CUstream)new_stream(device, flags, priority);
    TRACE(device, *out);
    return OK;
}
