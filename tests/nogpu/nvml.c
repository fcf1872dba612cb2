/* Stand-in for NVML (libnvidia-ml.so.1). It sees every GPU, whatever CUDA_VISIBLE_DEVICES says. */
#include "nogpu.h"
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <unistd.h>

#define OK NVML_SUCCESS
static _Atomic int users;

#define REQUIRE(condition, error)                                                                            \
    do {                                                                                                     \
        if (!(condition)) return NVML_ERROR_##error;                                                         \
    } while (0)
#define DEVICE(d)                                                                                            \
    REQUIRE(users, UNINITIALIZED);                                                                           \
    REQUIRE(handle, INVALID_ARGUMENT);                                                                       \
    Device *d = (Device *)handle

static nvmlReturn_t put(char *out, unsigned length, const char *text) {
    REQUIRE(strlen(text) < length, INSUFFICIENT_SIZE);
    strcpy(out, text);
    return OK;
}

static bool allowed(Device *d) { return !d->mig_enabled || atoi(getenv("NOGPU_NVML_PRIVILEGED") ?: "0"); }

nvmlReturn_t nvmlInit_v2(void) {
    find_gpus();
    REQUIRE(gpu_count, DRIVER_NOT_LOADED);
    users++;
    return OK;
}
nvmlReturn_t nvmlInit(void) { return nvmlInit_v2(); }
nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
nvmlReturn_t nvmlShutdown(void) {
    REQUIRE(users, UNINITIALIZED);
    users--;
    return OK;
}
const char *nvmlErrorString(nvmlReturn_t result) { return result ? "NVML error" : "Success"; }
nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned length) { return put(out, length, "580.00.00"); }
nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) {
    *version = CUDART_VERSION;
    return OK;
}
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) {
    return nvmlSystemGetCudaDriverVersion(version);
}

/* Handles and identity */

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    REQUIRE(users, UNINITIALIZED);
    *count = gpu_count;
    return OK;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out) {
    REQUIRE(users, UNINITIALIZED);
    REQUIRE(index < (unsigned)gpu_count, INVALID_ARGUMENT);
    *out = (nvmlDevice_t)&gpus[index];
    return OK;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *out) {
    REQUIRE(users, UNINITIALIZED);
    Device *d = device_by_uuid(uuid);
    REQUIRE(d && !strcmp(d->uuid, uuid), NOT_FOUND);
    *out = (nvmlDevice_t)d;
    return OK;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *id, nvmlDevice_t *out) {
    unsigned bus;
    REQUIRE(sscanf(id, "%*x:%x", &bus) == 1, INVALID_ARGUMENT);
    return nvmlDeviceGetHandleByIndex_v2(bus - 1, out);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t handle, char *out, unsigned length) {
    DEVICE(d);
    return put(out, length, d->name);
}
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t handle, char *out, unsigned length) {
    DEVICE(d);
    return put(out, length, d->uuid);
}
nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t handle, unsigned *out) {
    DEVICE(d);
    *out = d->parent ? d->slot : d->gpu;
    return OK;
}

/* As in the runtime, whole GPUs reach each other and MIG has no peers. */
nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t handle, nvmlDevice_t other, nvmlGpuP2PCapsIndex_t index,
                                    nvmlGpuP2PStatus_t *out) {
    DEVICE(d);
    Device *peer = (Device *)other;
    REQUIRE(peer && !d->parent && !peer->parent && index < NVML_P2P_CAPS_INDEX_UNKNOWN, INVALID_ARGUMENT);
    bool linked = !d->mig_enabled && !peer->mig_enabled && index != NVML_P2P_CAPS_INDEX_NVLINK;
    *out = linked ? NVML_P2P_STATUS_OK : NVML_P2P_STATUS_NOT_SUPPORTED;
    return OK;
}

/* Memory, utilization and processes */

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t handle, nvmlMemory_t *out) {
    DEVICE(d);
    REQUIRE(allowed(d), NO_PERMISSION);
    LOCK;
    size_t bytes = used(d);
    *out = (nvmlMemory_t){.total = d->total, .used = bytes, .free = d->total - bytes};
    return OK;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t handle, nvmlMemory_v2_t *out) {
    nvmlMemory_t m;
    nvmlReturn_t result = nvmlDeviceGetMemoryInfo(handle, &m);
    if (result == OK)
        *out = (nvmlMemory_v2_t){out->version, .total = m.total, .used = m.used, .free = m.free};
    return result;
}

/* 100 while any stream of the device is busy, otherwise 0. */
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t handle, nvmlUtilization_t *out) {
    DEVICE(d);
    REQUIRE(!d->mig_enabled && !d->parent, NOT_SUPPORTED);
    LOCK;
    *out =
        (nvmlUtilization_t){.gpu = d->has_context && device_ready(d->default_stream.device) > now ? 100 : 0};
    return OK;
}

static unsigned instance_id(Device *d) { return d->slot + 1; }

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t handle, unsigned *count,
                                                     nvmlProcessInfo_t *out) {
    DEVICE(d);
    REQUIRE(allowed(d), NO_PERMISSION);
    LOCK;
    unsigned room = *count;
    User found[MAX_PROCESSES];
    *count = users_of(d, found);
    REQUIRE(room >= *count, INSUFFICIENT_SIZE);
    for (unsigned i = 0; i < *count; i++)
        out[i] = (nvmlProcessInfo_t){found[i].pid, found[i].bytes, d->parent ? instance_id(d) : UINT32_MAX,
                                     d->parent ? 0 : UINT32_MAX};
    return OK;
}

/* PyTorch calls this older form to word its out-of-memory message. */
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t handle, unsigned *count,
                                                  nvmlProcessInfo_v1_t *out) {
    nvmlProcessInfo_t info[MAX_PROCESSES];
    nvmlReturn_t result = nvmlDeviceGetComputeRunningProcesses_v3(handle, count, info);
    for (unsigned i = 0; result == OK && i < *count; i++)
        out[i] = (nvmlProcessInfo_v1_t){info[i].pid, info[i].usedGpuMemory};
    return result;
}

/* MIG */

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t handle, unsigned *current, unsigned *pending) {
    DEVICE(d);
    REQUIRE(d->mig_enabled, NOT_SUPPORTED);
    *current = *pending = NVML_DEVICE_MIG_ENABLE;
    return OK;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t handle, unsigned index, nvmlDevice_t *out) {
    DEVICE(d);
    REQUIRE(d->mig_enabled, NOT_SUPPORTED);
    REQUIRE(index < MAX_SLICES, INVALID_ARGUMENT);
    REQUIRE(d->slices[index], NOT_FOUND);
    *out = (nvmlDevice_t)d->slices[index];
    return OK;
}

#define SLICE(d)                                                                                             \
    DEVICE(d);                                                                                               \
    REQUIRE(d->parent, NOT_SUPPORTED)
nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t handle, unsigned *out) {
    DEVICE(d);
    *out = d->mig_enabled ? MAX_SLICES : 0;
    return OK;
}
nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t handle, unsigned *out) {
    DEVICE(d);
    *out = d->parent != NULL;
    return OK;
}
nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t handle, nvmlDevice_t *out) {
    SLICE(d);
    *out = (nvmlDevice_t)d->parent;
    return OK;
}
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t handle, unsigned *out) {
    SLICE(d);
    *out = instance_id(d);
    return OK;
}
nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t handle, unsigned *out) {
    SLICE(d);
    *out = 0;
    return OK;
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t handle, nvmlDeviceAttributes_t *out) {
    SLICE(d);
    *out = (nvmlDeviceAttributes_t){.multiprocessorCount = d->sms,
                                    .gpuInstanceSliceCount = d->compute_slices,
                                    .computeInstanceSliceCount = d->compute_slices,
                                    .memorySizeMB = d->total / MIB};
    return OK;
}

/* PyTorch insists that these exist. */
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t handle, unsigned link,
                                                 nvmlIntNvLinkDeviceType_t *out) {
    return NVML_ERROR_NOT_SUPPORTED;
}
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t handle, unsigned link, nvmlPciInfo_t *out) {
    return NVML_ERROR_NOT_SUPPORTED;
}
nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t handle, nvmlGpuFabricInfoV_t *out) {
    return NVML_ERROR_NOT_SUPPORTED;
}
