/* Streams, events and graphs. Work runs as late as it may: when the host, or another stream,
 * waits for it. */
#include <deque>
#include <set>
#include <string>
#include <vector>

#include "tests/emulator/emulator.h"

using namespace emulator;

struct CUgraph_st {
    std::vector<task> tasks;
    bool spoiled;
};

struct CUgraphExec_st {
    std::vector<task> tasks;
};

struct CUstream_st {
    std::deque<task> queue;
    uint64_t finished;        /* tasks since the start */
    uint64_t last_collective; /* their number up to it */
    cudaGraph_t capture;
    size_t gpu;
};

struct CUevent_st : milestone {};

static std::set<cudaStream_t> streams;

static uint64_t submitted(cudaStream_t stream) {
    return stream->finished + stream->queue.size();
}

static void finish(cudaStream_t stream, uint64_t tasks);

/* Awaited work that itself waits for nothing overtakes the stream that awaits it. So a missing wait
 * shows at either end: work runs too early without one before it, and too late without one after.
 */
static void let_others_overtake(cudaStream_t stream, uint64_t tasks) {
    for (uint64_t i = stream->finished; i < tasks; i++) {
        auto [other, awaited] = stream->queue[i - stream->finished].awaited;
        if (other == stream || !streams.count(other))
            continue;
        uint64_t unhindered = other->finished;
        while (unhindered < awaited && other->queue[unhindered - other->finished].kind != WAIT)
            unhindered++;
        finish(other, unhindered);
    }
}

/* A dependent kernel gets its start before the kernel ahead of it has done anything, so whatever
 * it reads or writes too early is wrong. */
static void finish(cudaStream_t stream, uint64_t tasks) {
    let_others_overtake(stream, tasks);
    for (bool started = false; stream->finished < tasks; stream->finished++) {
        const task &current = stream->queue[0];
        const grid *next = stream->finished + 1 < tasks ? stream->queue[1].kernel.get() : nullptr;
        bool overlaps = current.kernel && next && next->dependent;
        if (current.kind != COPY && current.kind != WAIT)
            expose_device_memory(true);
        if (overlaps)
            start_early(*next);
        if (current.kernel)
            run(*current.kernel, started);
        else if (current.kind != WAIT)
            current.action();
        else if (streams.count(current.awaited.stream))
            finish(current.awaited.stream, current.awaited.tasks);
        started = overlaps;
        stream->queue.pop_front();
    }
    expose_device_memory(false);
}

/* Stricter than CUDA, which takes copies and events for another GPU than the thread's. */
static cudaError_t check_stream(cudaStream_t stream) {
    if (!streams.count(stream))
        return refuse(cudaErrorInvalidResourceHandle,
                      "work for the default stream, or for a destroyed one");
    return stream->gpu == current_gpu()
               ? cudaSuccess
               : refuse(cudaErrorInvalidResourceHandle, "work for another GPU than the thread's");
}

static const char *name_of(const task &work) {
    if (work.kind == COMPUTATION)
        return work.kernel && work.kernel->dependent ? "dependent" : "launch";
    if (work.kind == COLLECTIVE)
        return work.in_window ? "symmetric" : "collective";
    return work.kind == COPY ? "copy" : "order";
}

static void enqueue(cudaStream_t stream, task work) {
    if (work.kind == COLLECTIVE)
        stream->last_collective = submitted(stream) + 1;
    stream->queue.push_back(std::move(work));
}

cudaError_t emulator::submit(cudaStream_t stream, task work) {
    if (cudaError_t status = check_stream(stream))
        return status;
    if (stream->capture) {
        stream->capture->tasks.push_back(std::move(work));
        return stream->capture->spoiled ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
    }
    trace("%s", name_of(work));
    enqueue(stream, std::move(work));
    return cudaSuccess;
}

bool emulator::is_capturing(cudaStream_t stream) {
    return streams.count(stream) && stream->capture;
}

bool emulator::interrupts_capture(const char *call) {
    bool interrupts = false;
    for (cudaStream_t stream : streams)
        if (stream->capture)
            interrupts = stream->capture->spoiled = true;
    if (interrupts)
        refuse(cudaErrorStreamCaptureUnsupported, "capture forbids %s", call);
    return interrupts;
}

void emulator::finish_all_streams() {
    trace("synchronize");
    for (cudaStream_t stream : streams)
        finish(stream, submitted(stream));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    streams.insert(*stream = new CUstream_st());
    (*stream)->gpu = current_gpu();
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    if (interrupts_capture("waiting for a stream"))
        return cudaErrorStreamCaptureUnsupported;
    trace("synchronize");
    finish(stream, submitted(stream));
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    finish(stream, submitted(stream));
    streams.erase(stream);
    delete stream->capture;
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new CUevent_st();
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

/* Collectives cannot be put off past this point: another rank may wait for them while this one
 * sleeps in MPI, where a real GPU would go on by itself. */
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    if (cudaError_t status = check_stream(stream))
        return status;
    if (interrupts_capture("an event that is awaited outside the graph"))
        return cudaErrorCapturedEvent;
    trace("signal %p", (void *)event);
    *event = {{stream, submitted(stream)}};
    finish(stream, stream->last_collective);
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    if (interrupts_capture("waiting for an event"))
        return cudaErrorStreamCaptureUnsupported;
    trace("wait %p", (void *)event);
    if (streams.count(event->stream))
        finish(event->stream, event->tasks);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    if (interrupts_capture("waiting for work outside the graph"))
        return cudaErrorStreamCaptureIsolation;
    return submit(stream, {WAIT, nullptr, nullptr, *event});
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    if (cudaError_t status = check_stream(stream))
        return status;
    if (stream->capture)
        return refuse(cudaErrorIllegalState, "the stream is capturing already");
    stream->capture = new CUgraph_st();
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    if (!is_capturing(stream))
        return refuse(cudaErrorIllegalState, "the stream is not capturing");
    std::unique_ptr<CUgraph_st> captured(stream->capture);
    stream->capture = nullptr;
    *graph = captured->spoiled ? nullptr : captured.release();
    return *graph ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long) {
    *executable = new CUgraphExec_st{graph->tasks};
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    delete executable;
    return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t stream) {
    return check_stream(stream);
}

/* No kernel overlaps a graph's first one. */
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    if (interrupts_capture("replaying a graph"))
        return cudaErrorStreamCaptureUnsupported;
    if (cudaError_t status = check_stream(stream))
        return status;
    auto report = [] { trace("ran %zu %zu", work_done.copied_bytes, work_done.pair_products); };
    std::string contents;
    enqueue(stream, {COPY, [] { work_done = {}; }});
    for (const task &work : executable->tasks) {
        contents += std::string(" ") + name_of(work);
        enqueue(stream, work);
    }
    enqueue(stream, {COPY, report});
    trace("replay%s", contents.c_str());
    return cudaSuccess;
}
