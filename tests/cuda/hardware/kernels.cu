// What a user's extension does: plain launches, with no torch in sight.
#include <cuda_runtime.h>

__device__ void spin(long long cycles) {
    for (long long began = clock64(); clock64() - began < cycles;) {}
}

__global__ void triple(int *out, const int *in, int count, long long delay) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= count) return;
    int value = in[at];
    spin(delay);
    out[at] = 3 * value;
}

__global__ void note_multiprocessor(int *out) {
    int id;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
    spin(20000);  // so that the blocks spread over every multiprocessor that they may use
    if (threadIdx.x == 0) out[blockIdx.x] = id;
}

// On stream 0. The copy is for the stand-in driver, whose kernels compute nothing.
extern "C" int launch_triple(int *out, int *copy, const int *in, int count, long long delay) {
    triple<<<(count + 255) / 256, 256>>>(out, in, count, delay);
    if (cudaError_t error = cudaGetLastError()) return error;
    return cudaMemcpyAsync(copy, in, count * sizeof(int), cudaMemcpyDeviceToDevice, 0);
}

extern "C" int launch_note_multiprocessor(int *out, int blocks, cudaStream_t stream) {
    note_multiprocessor<<<blocks, 1024, 0, stream>>>(out);
    return cudaGetLastError();
}
