/* Stand-in for cuRAND's uniform numbers. They follow from the seed and the offset, as real ones do,
 * but they are other numbers, and they are written at once and not when the stream gets there. */
#include "nogpu.h"

typedef struct { uint64_t seed, offset; } Generator;

int curandCreateGenerator(Generator **out, int type) { *out = calloc(1, sizeof **out); return 0; }
int curandDestroyGenerator(Generator *g) { free(g); return 0; }
int curandSetPseudoRandomGeneratorSeed(Generator *g, uint64_t seed) { g->seed = seed; return 0; }
int curandSetGeneratorOffset(Generator *g, uint64_t offset) { g->offset = offset; return 0; }
int curandSetStream(Generator *g, cudaStream_t stream) { return 0; }

int curandGenerateUniformDouble(Generator *g, double *out, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = (g->seed + ++g->offset * 0x9e3779b97f4a7c15u) * 0xd1342543de82ef95u;
        out[i] = ((bits ^ bits >> 29) >> 11) * 0x1p-53;
    }
    return 0;
}
