/* How kernels share work among OpenMP's threads.
 *
 * A decode step has five short jobs a layer, and a fork and join for each would cost a tenth of the
 * step. So the threads stand by in one parallel region and watch for jobs. Each starts on its own
 * run of the items, which keeps its reads sequential, and then helps its neighbours from the far
 * end of theirs. A job is over when its items are done, so a thread that has lost its core delays
 * no one unless it holds an item. */
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>

#include "base/host.h"
#include "kernels/cpu/cpu.h"

enum { NEIGHBOURS = 3, SPINS_BEFORE_YIELDING = 2000, APART_BYTES = 128 };

enum { SUCCESSORS = 4096, IDLE_FETCH_BYTES = 256 << 10, LINE_BYTES = 64 };

typedef struct {
    const char *start;
    size_t plane_bytes;
} planes;

/* What a thread fetches while it waits. */
typedef struct {
    planes wanted;
    size_t done_bytes; /* of each */
} fetch;

/* Items not yet taken: the first in the low half, the end in the high half. */
typedef struct {
    _Alignas(APART_BYTES) _Atomic uint64_t bounds;
    /* Written before `bounds`, and read only by a thread that has taken an item from them. */
    ls_cpu_job *job;
    const void *context;
    planes wanted_next; /* where the thread's share of the next matrix is likely to start */
} run;

struct ls_thread_pool {
    int threads;
    int present; /* in the region at hand; 0 outside one */
    planes successors[SUCCESSORS],
        *last; /* by a hash of the matrix before; a clash only misleads */
    fetch leaders_fetch;
    _Alignas(APART_BYTES) atomic_bool dismissed;
    _Alignas(APART_BYTES) atomic_int undone;
    run runs[]; /* [thread] */
};

ls_thread_pool *ls_thread_pool_create(int threads) {
    size_t bytes = sizeof(ls_thread_pool) + threads * sizeof(run);
    ls_thread_pool *team = ls_alloc_aligned(APART_BYTES, bytes);
    team->threads = threads;
    team->last = team->successors;
    return team;
}

void ls_cpu_note_weights(ls_device *device, const void *start, size_t plane_bytes) {
    ls_thread_pool *team = ((ls_cpu *)device)->team;
    *team->last = (planes){start, plane_bytes};
    team->last = &team->successors[ls_mix((uintptr_t)start) % SUCCESSORS];
}

/* Takes a part of what is left, from the front or the back, and returns how many items that was.
 * Large parts keep the reads long; they shrink towards the end, so that the threads finish
 * together. */
static int do_some(run *from, bool back, planes *wanted_next) {
    uint64_t bounds = atomic_load_explicit(&from->bounds, memory_order_relaxed), count = 0;
    do {
        uint64_t left = (bounds >> 32) - (uint32_t)bounds;
        if (left == 0)
            return 0;
        count = LS_CEIL_DIV(left, 3);
    } while (!atomic_compare_exchange_weak(&from->bounds, &bounds,
                                           back ? bounds - (count << 32) : bounds + count));
    int first = (int)(back ? (bounds >> 32) - count : (uint32_t)bounds);
    if (!back)
        *wanted_next = from->wanted_next;
    for (int item = first; item < first + (int)count; item++)
        from->job(from->context, item);
    return (int)count;
}

static bool has_items(run *from) {
    uint64_t bounds = atomic_load_explicit(&from->bounds, memory_order_relaxed);
    return (uint32_t)bounds != bounds >> 32;
}

static void work(ls_thread_pool *team, int thread, int threads, fetch *idle) {
    planes wanted = idle->wanted;
    int done = 0;
    for (int i = 0, reach = NEIGHBOURS; i <= reach && i < threads; i++)
        for (int count; (count = do_some(&team->runs[(thread + i) % threads], i > 0, &wanted));
             done += count)
            reach = i + NEIGHBOURS;
    if (done > 0)
        team->undone -= done;
    if (wanted.start != idle->wanted.start)
        *idle = (fetch){wanted, 0};
}

static void relax(unsigned spins, fetch *idle) {
    if (idle->wanted.start && idle->done_bytes < IDLE_FETCH_BYTES / PLANES) {
        for (int line = 0; line < 2; line++, idle->done_bytes += LINE_BYTES)
            for (int plane = 0; plane < PLANES; plane++)
                __builtin_prefetch(
                    idle->wanted.start + plane * idle->wanted.plane_bytes + idle->done_bytes, 0, 2);
        return;
    }
    if (spins > SPINS_BEFORE_YIELDING)
        sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

void ls_cpu_stand_by(ls_device *device, void (*lead)(void *context), void *context) {
    ls_thread_pool *team = ((ls_cpu *)device)->team;
    team->dismissed = false;
#pragma omp parallel num_threads(team->threads) if (team->threads > 1)
    {
        int thread = omp_get_thread_num(), threads = omp_get_num_threads();
        if (thread == 0) {
            team->present = threads;
            lead(context);
            team->present = 0;
            team->dismissed = true;
        }
        fetch idle = {0};
        for (unsigned spins = 0; !team->dismissed; spins++) {
            if (has_items(&team->runs[thread])) {
                work(team, thread, threads, &idle);
                spins = 0;
            }
            relax(spins, &idle);
        }
    }
}

typedef struct {
    ls_thread_pool *team;
    int items;
    ls_cpu_job *job;
    const void *context;
} posting;

static void post_and_work(void *context) {
    const posting *post = context;
    ls_thread_pool *team = post->team;
    int threads = LS_MIN(team->present, post->items);
    planes next = *team->last;
    atomic_store_explicit(&team->undone, post->items, memory_order_relaxed);
    for (int thread = threads - 1; thread >= 0; thread--) {
        run *share = &team->runs[thread];
        uint64_t first = (uint64_t)post->items * thread / threads;
        uint64_t end = (uint64_t)post->items * (thread + 1) / threads;
        share->job = post->job;
        share->context = post->context;
        share->wanted_next = next;
        if (next.start)
            share->wanted_next.start += next.plane_bytes / team->present * thread;
        atomic_store_explicit(&share->bounds, end << 32 | first, memory_order_release);
    }
    work(team, 0, team->present, &team->leaders_fetch);
    for (unsigned spins = 0; team->undone > 0; spins++)
        relax(spins, &team->leaders_fetch);
}

void ls_cpu_share(ls_device *device, bool worth_threads, int items, ls_cpu_job *job,
                  const void *context) {
    ls_thread_pool *team = ((ls_cpu *)device)->team;
    posting post = {team, items, job, context};
    if (team->threads == 1 || items <= 1 || !worth_threads) {
        for (int item = 0; item < items; item++)
            job(context, item);
    } else if (team->present) {
        post_and_work(&post);
    } else {
        ls_cpu_stand_by(device, post_and_work, &post);
    }
}
