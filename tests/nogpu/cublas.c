/* Stand-in for cuBLAS and cuBLASLt: a product is one empty kernel on the right stream.
 * Unused trailing parameters are left out, so the vendor's headers are not included. */
#include "nogpu.h"

enum { SUCCESS = 0, NOT_INITIALIZED = 1, EXECUTION_FAILED = 13 };
typedef struct {
    cudaStream_t stream;
    int math_mode, pointer_mode;
} Handle;

int cublasCreate_v2(Handle **out) {
    if (after_fork(__func__)) return NOT_INITIALIZED;
    *out = calloc(1, sizeof **out);
    return SUCCESS;
}
int cublasDestroy_v2(Handle *h) {
    free(h);
    return SUCCESS;
}
int cublasSetStream_v2(Handle *h, cudaStream_t stream) {
    h->stream = stream;
    return SUCCESS;
}
int cublasGetStream_v2(Handle *h, cudaStream_t *out) {
    *out = h->stream;
    return SUCCESS;
}
int cublasSetMathMode(Handle *h, int mode) {
    h->math_mode = mode;
    return SUCCESS;
}
int cublasGetMathMode(Handle *h, int *out) {
    *out = h->math_mode;
    return SUCCESS;
}
int cublasSetPointerMode_v2(Handle *h, int mode) {
    h->pointer_mode = mode;
    return SUCCESS;
}
int cublasGetPointerMode_v2(Handle *h, int *out) {
    *out = h->pointer_mode;
    return SUCCESS;
}

static int product(const char *name, cudaStream_t stream) {
    return launch(name, name, NULL, stream) ? EXECUTION_FAILED : SUCCESS;
}

#define PRODUCT(name)                                                                                        \
    int cublas##name(Handle *h) { return product(__func__, h->stream); }
#define PRODUCTS(T) PRODUCT(T##gemm_v2) PRODUCT(T##gemv_v2) PRODUCT(T##gemmStridedBatched)
PRODUCTS(S)
PRODUCTS(D) PRODUCTS(C) PRODUCTS(Z) PRODUCT(Sdot_v2) PRODUCT(Ddot_v2) PRODUCT(DotEx) PRODUCT(SgemmEx)
    PRODUCT(GemmEx) PRODUCT(GemmStridedBatchedEx)

#define IGNORE(name)                                                                                         \
    int cublas##name(void) { return SUCCESS; }
#define DESCRIPTOR(name)                                                                                     \
    int cublasLt##name##Create(void **out) {                                                                 \
        *out = (void *)1;                                                                                    \
        return SUCCESS;                                                                                      \
    }                                                                                                        \
    IGNORE(Lt##name##Destroy) IGNORE(Lt##name##SetAttribute)
        IGNORE(SetWorkspace_v2) IGNORE(SetSmCountTarget) DESCRIPTOR(MatmulDesc) DESCRIPTOR(MatmulPreference)
            DESCRIPTOR(MatrixLayout)

                int cublasLtMatmulAlgoGetHeuristic(void *h, void *op, void *a, void *b, void *c, void *d,
                                                   void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return SUCCESS;
}
int cublasLtMatmul(void *h, void *op, void *alpha, void *A, void *a, void *B, void *b, void *beta, void *C,
                   void *c, void *D, void *d, void *algorithm, void *workspace, size_t bytes,
                   cudaStream_t stream) {
    return product(__func__, stream);
}
