/* CUDA graphs, made by stream capture. Captured work is given its time from the start of the graph,
 * and each launch queues all of it again from the instant the launching stream is ready. */
#include "nogpu.h"
#include <unistd.h>

typedef struct Graph {
    Work *nodes;
    size_t count;
    Time length, busy_until;
    /* While it is being captured. The first member is the stream on which that began. */
    uint64_t id;
    enum cudaStreamCaptureMode mode;
    int thread, member_count;
    bool invalid;
    Stream *members[MAX_BRANCHES];
    struct Graph *next;
} Graph;

int graph_count;
static Graph *captures;
static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

static Graph *capture_with(uint64_t id) {
    Graph *g = captures;
    while (g && g->id != id) g = g->next;
    return g;
}

static cudaError_t spoil(Graph *g, cudaError_t error) {
    if (g) g->invalid = true;
    return error;
}

/* What a capture forbids */

cudaError_t check_unsafe_call(void) {
    cudaError_t error = cudaSuccess;
    for (Graph *g = captures; g && thread_mode != cudaStreamCaptureModeRelaxed; g = g->next)
        if (g->thread == gettid()
                ? g->mode != cudaStreamCaptureModeRelaxed
                : g->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal)
            error = spoil(g, cudaErrorStreamCaptureUnsupported);
    return error;
}

cudaError_t check_device_wait(int device) {
    cudaError_t error = check_unsafe_call();
    for (Graph *g = captures; g; g = g->next)
        for (int i = 0; i < g->member_count; i++)
            if (g->members[i]->device == device) error = spoil(g, cudaErrorStreamCaptureUnsupported);
    return error;
}

/* The capture, if any, that `s` would wait for by being the legacy stream. */
static Graph *implicit_capture(Stream *s) {
    for (Graph *g = captures; g && s == &visible[s->device]->default_stream; g = g->next)
        for (int i = 0; i < g->member_count; i++)
            if (g->members[i]->device == s->device && !(g->members[i]->flags & cudaStreamNonBlocking))
                return g;
    return NULL;
}

cudaError_t check_stream_use(Stream *s) {
    Graph *g = implicit_capture(s);
    if (g) return spoil(g, cudaErrorStreamCaptureImplicit);
    g = capture_with(s->place.capture);
    return g && g->invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t check_stream_wait(Stream *s) {
    if (s->place.capture) return spoil(capture_with(s->place.capture), cudaErrorStreamCaptureUnsupported);
    return check_stream_use(s) ?: check_unsafe_call();
}

cudaError_t check_event_wait(Event *e) {
    if (e->place.capture) return spoil(capture_with(e->place.capture), cudaErrorCapturedEvent);
    return check_unsafe_call();
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    RUNTIME_CALL(__func__);
    enum cudaStreamCaptureMode old = thread_mode;
    if (*mode > cudaStreamCaptureModeRelaxed) return fail(cudaErrorInvalidValue);
    thread_mode = *mode, *mode = old;
    return cudaSuccess;
}

/* Capture */

static int branch_of(Graph *g, Stream *s) {
    for (int i = 0; i < g->member_count; i++)
        if (g->members[i] == s) return i;
    if (g->member_count == MAX_BRANCHES) abort();
    s->place = (Place){g->id};
    g->members[g->member_count] = s;
    return g->member_count++;
}

void capture_work(Stream *s, Work work, Time duration) {
    Graph *g = capture_with(s->place.capture);
    s->place.follows[branch_of(g, s)]++;
    work.due = s->place.time += duration;
    g->length = later(g->length, work.due);
    g->nodes = realloc(g->nodes, (g->count + 1) * sizeof work);
    g->nodes[g->count++] = work;
}

cudaError_t capture_wait(Stream *s, Event *e) {
    Graph *own = capture_with(s->place.capture), *g = capture_with(e->place.capture);
    if (!e->place.capture) return e->done ? spoil(own, cudaErrorStreamCaptureIsolation) : cudaSuccess;
    if (!g) return spoil(own, cudaErrorInvalidValue);
    if (own && own != g) return spoil(own, spoil(g, cudaErrorStreamCaptureMerge));
    if (s == &visible[s->device]->default_stream) return spoil(g, cudaErrorStreamCaptureImplicit);
    branch_of(g, s);
    s->place.time = later(s->place.time, e->place.time);
    for (int i = 0; i < g->member_count; i++)
        if (s->place.follows[i] < e->place.follows[i]) s->place.follows[i] = e->place.follows[i];
    return cudaSuccess;
}

static Graph *new_graph(Graph graph) {
    graph_count++;
    return memcpy(malloc(sizeof graph), &graph, sizeof graph);
}

static cudaError_t free_graph(Graph *g) {
    if (!g) return cudaErrorInvalidValue;
    graph_count--;
    free(g->nodes);
    free(g);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, enum cudaStreamCaptureMode mode) {
    ENTER;
    static uint64_t last_id;
    Stream *s = stream_of(handle);
    if (s == &visible[s->device]->default_stream) return fail(cudaErrorStreamCaptureUnsupported);
    if (s->place.capture) return fail(cudaErrorIllegalState);
    TRACE(s->device, handle);
    captures = new_graph((Graph){.id = ++last_id, .mode = mode, .thread = gettid(), .next = captures});
    branch_of(captures, s);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *out) {
    ENTER;
    Stream *s = stream_of(handle);
    Graph *g = capture_with(s->place.capture), **at = &captures;
    *out = NULL;
    if (!g) return fail(cudaErrorIllegalState);
    if (s != g->members[0]) return fail(spoil(g, cudaErrorStreamCaptureUnmatched));
    if (g->mode != cudaStreamCaptureModeRelaxed && g->thread != gettid())
        return fail(spoil(g, cudaErrorStreamCaptureWrongThread));
    TRACE(s->device, handle);
    cudaError_t error = g->invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
    for (int i = g->member_count; i--;) {
        if (s->place.follows[i] < g->members[i]->place.follows[i])
            error = error ?: cudaErrorStreamCaptureUnjoined;
        g->members[i]->place = (Place){0};
    }
    while (*at != g) at = &(*at)->next;
    *at = g->next;
    if (error) return free_graph(g), fail(error);
    *out = (cudaGraph_t)g;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *n) {
    RUNTIME_CALL(__func__);
    LOCK;
    *status = cudaStreamCaptureStatusNone;
    if (!captures) return cudaSuccess;
    if (implicit_capture(stream_of(handle))) return fail(cudaErrorStreamCaptureImplicit);
    Graph *g = capture_with(stream_of(handle)->place.capture);
    if (!g) return cudaSuccess;
    *status = g->invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id) *id = g->id;
    if (graph) *graph = (cudaGraph_t)g;
    if (nodes) *nodes = NULL;
    if (edges) *edges = NULL;
    if (n) *n = 0;
    return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus *status) {
    RUNTIME_CALL(__func__);
    return cudaStreamGetCaptureInfo(s, status, NULL, NULL, NULL, NULL, NULL);
}

/* Graphs. An executable one is a copy. */

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    ENTER;
    Graph *g = (Graph *)graph;
    if (nodes) return fail(cudaErrorNotSupported); /* they can only be counted */
    *count = g->count;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags) {
    ENTER;
    Graph *g = (Graph *)graph;
    if (!g) return fail(cudaErrorInvalidValue);
    Work *nodes = calloc(g->count, sizeof *nodes);
    for (size_t i = 0; i < g->count; i++) nodes[i] = g->nodes[i];
    *out = (cudaGraphExec_t)new_graph((Graph){nodes, g->count, g->length});
    return cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(out, graph, flags);
}

/* A launch also waits for the graph's previous launch, whatever stream that was on. */
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
    ENTER;
    Graph *g = (Graph *)graph;
    Stream *s = stream_of(handle);
    TRY(s->place.capture ? check_stream_wait(s) : check_stream_use(s));
    TRACE(s->device, handle);
    Time start = later(stream_ready(s), g->busy_until);
    for (size_t i = 0; i < g->count; i++) schedule(g->nodes[i], start + g->nodes[i].due);
    s->busy_until = g->busy_until = start + g->length;
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    ENTER;
    return fail(free_graph((Graph *)graph));
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    ENTER;
    return fail(free_graph((Graph *)graph));
}
