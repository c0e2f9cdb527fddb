/* Runs a grid, one block after another. A block's threads are fibers. A lane runs to its next sync
 * point and then yields to the next lane. A warp runs alone until it reaches a block-wide barrier,
 * which is as far as real warps can drift apart.
 *
 * A sync point is an instruction at which a thread must wait for others, and a thread's `stop` is
 * the one that it waits at. A dependent kernel may start before the previous one ends: its first
 * block is then early, and runs only as far as wait_for_previous_kernel(). */
#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>

#include "tests/emulator/primitives.h"

namespace emulator {

constexpr int WARP = 32, MAX_THREADS = 1024, MAX_COPIES = 128;
constexpr size_t STACK_BYTES = 64 << 10;

struct async_copy {
    uint4 data;
    void *target;
    unsigned bytes, group;
};

struct gpu_thread {
    resume_point own;
    sync_point stop;
    unsigned started_copies, completed_copies, groups;
    async_copy copies[MAX_COPIES];
};

struct gpu_block {
    const grid *kernel;
    uint3 index;
    std::unique_ptr<uint4[]> shared;
    bool early;  /* the previous kernel has not run yet */
    bool waited; /* it has called wait_for_previous_kernel() */
    gpu_thread *threads;
    char *stacks;    /* of the threads, end to end */
    unsigned fibers; /* the number created so far */
};

thread_context current_thread;
kernel_work work_done;
static resume_point scheduler;
static gpu_block *block; /* the running block */
static gpu_thread *thread;
/* One of these may hold a dependent kernel's first block while the other runs the previous
 * kernel. */
static gpu_block blocks[2];

/* Selects the fiber to run next: the first thread from `index` to the end of its warp that has
 * not exited, or else the scheduler. */
static inline const resume_point *next_fiber(unsigned index, unsigned warp_end) {
    while (index < warp_end && block->threads[index].stop == EXIT)
        index++;
    if (index == warp_end)
        return &scheduler;
    thread = &block->threads[index];
    current_thread.thread_index.x = index;
    return &thread->own;
}

/* The next fiber is the warp's next live lane or, after its last lane, the scheduler. */
fiber_switch yield_at(sync_point stop) {
    thread->stop = stop;
    resume_point *own = &thread->own;
    unsigned index = current_thread.thread_index.x;
    return {own, next_fiber(index + 1, (index | (WARP - 1)) + 1)};
}

/* A fiber is reused for one block after another. */
static void thread_main() {
    for (;;) {
        block->kernel->thread();
        synchronise(EXIT);
    }
}

static void *map_lazily(size_t bytes) {
    void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        fault("out of host memory");
    return memory;
}

/* Resets a block's state to run block `index`: fills its shared memory with NaN, and creates any
 * fibers that it still lacks. The threads start as if they stood at a barrier. */
static void begin_block(gpu_block &fresh, uint3 index) {
    fresh.index = index;
    fresh.waited = false;
    memset(fresh.shared.get(), 0xff, fresh.kernel->shared_bytes);
    for (unsigned i = 0; i < fresh.kernel->threads.x; i++) {
        gpu_thread &t = fresh.threads[i];
        /* The stacks' tops are staggered, or they would all compete for the same cache sets. */
        if (i == fresh.fibers)
            t.own = make_fiber<thread_main>(fresh.stacks + fresh.fibers++ * STACK_BYTES,
                                            STACK_BYTES - i % WARP * 448);
        t.stop = BARRIER;
        t.started_copies = t.completed_copies = t.groups = 0;
    }
}

/* Takes whichever of the two block states is free, and prepares it for the kernel's first block. */
static gpu_block &begin_grid(const grid &kernel) {
    gpu_block &fresh = blocks[blocks[0].kernel ? 1 : 0];
    fresh.kernel = &kernel;
    fresh.shared.reset(new uint4[LS_CEIL_DIV(kernel.shared_bytes, sizeof(uint4))]);
    if (!fresh.threads) {
        fresh.threads = (gpu_thread *)map_lazily(MAX_THREADS * sizeof(gpu_thread));
        fresh.stacks = (char *)map_lazily(MAX_THREADS * STACK_BYTES);
    }
    begin_block(fresh, {0, 0, 0});
    return fresh;
}

/* The sync point at which all the warp's remaining lanes have stopped, or EXIT if none remains. */
static sync_point common_stop(const gpu_thread *lanes) {
    sync_point stop = EXIT;
    bool whole = true;
    for (int i = 0; i < WARP; i++) {
        if (lanes[i].stop == EXIT)
            whole = false;
        else if (stop == EXIT)
            stop = lanes[i].stop;
        else if (lanes[i].stop != stop)
            fault("the lanes of a warp wait at different instructions");
    }
    if (!whole && stop < WARP_BARRIER)
        fault("a warp-wide instruction misses lanes that have exited");
    return stop;
}

/* Runs each lane of the warp that starts at thread `first` to its next sync point. ASan is told
 * that the warp's 32 stacks are a single one. */
static inline void run_lanes(unsigned first) {
#ifdef __SANITIZE_ADDRESS__
    void *fake_stack;
    const void *own;
    size_t own_bytes;
    __sanitizer_start_switch_fiber(&fake_stack, block->stacks + first * STACK_BYTES,
                                   WARP * STACK_BYTES);
    __sanitizer_finish_switch_fiber(fake_stack, &own, &own_bytes);
#endif
    switch_fiber(&scheduler, next_fiber(first, first + WARP));
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(&fake_stack, own, own_bytes);
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
}

/* Runs a warp until it reaches a block-wide barrier, waits for its inputs, or exits. `first` is its
 * first thread. Returns where it stopped. */
static sync_point run_warp(unsigned first) {
    sync_point stop = common_stop(&block->threads[first]);
    while (stop != EXIT) {
        run_lanes(first);
        stop = common_stop(&block->threads[first]);
        if (stop > WARP_BARRIER)
            break;
        execute_warp_instruction(stop);
    }
    return stop;
}

/* Runs the block to its end or, if it is early, until it waits for its inputs. Each round runs
 * every warp to its next block-wide barrier. */
static void run_block(gpu_block &running) {
    const grid &kernel = *running.kernel;
    block = &running;
    current_thread = {
        {}, running.index, kernel.threads, kernel.blocks, (char *)running.shared.get()};
    for (bool live = true, blocked = false; live && !blocked;) {
        live = false;
        for (unsigned first = 0; first < kernel.threads.x; first += WARP) {
            sync_point stop = run_warp(first);
            live |= stop != EXIT;
            blocked |= stop == INPUTS;
            if (stop == BARRIER && blocked)
                fault("only some warps wait for their inputs");
        }
    }
    if (kernel.dependent && !running.waited)
        fault("a block of a dependent kernel never waits for its inputs");
}

void start_early(const grid &kernel) {
    gpu_block &first = begin_grid(kernel);
    first.early = true;
    run_block(first);
}

/* The first block is already set up, and resumes where it stopped if it was started early. The
 * others reuse its state. */
void run_grid(const grid &kernel, bool started_early) {
    gpu_block &running =
        started_early ? blocks[blocks[0].kernel == &kernel ? 0 : 1] : begin_grid(kernel);
    running.early = false;
    run_block(running);
    dim3 size = kernel.blocks;
    for (unsigned i = 1; i < size.x * size.y * size.z; i++) {
        begin_block(running, {i % size.x, i / size.x % size.y, i / size.x / size.y});
        run_block(running);
    }
    running.kernel = nullptr;
}

/* Only an early block has to stop. For any other, the previous kernel has already run. */
void wait_for_previous_kernel() {
    block->waited = true;
    if (block->early)
        synchronise(INPUTS);
}

void check_shared(const void *memory, size_t bytes) {
    size_t offset = (uintptr_t)memory - (uintptr_t)current_thread.shared;
    if (offset % bytes || offset >= block->kernel->shared_bytes)
        fault("a misaligned or stray access at byte %zd of shared memory", offset);
}

/* Copies 16 or 4 bytes. With a constant size, each case is one instruction. */
static void move_piece(void *to, const void *from, size_t bytes) {
    if (bytes == sizeof(uint4))
        *(uint4 *)to = *(const uint4 *)from;
    else
        *(uint32_t *)to = *(const uint32_t *)from;
}

/* An asynchronous copy reads its source at once, and its target holds NaN until the thread waits
 * for it. That is the worst case at both ends. */
void start_copy(void *shared, const void *global, size_t bytes) {
    check_shared(shared, bytes);
    if ((uintptr_t)global & (bytes - 1))
        fault("an asynchronous copy from a misaligned address");
    if (thread->started_copies - thread->completed_copies == MAX_COPIES)
        fault("a thread has more than %d copies in flight", MAX_COPIES);
    if (thread->started_copies == thread->completed_copies)
        thread->started_copies = thread->completed_copies = 0;
    async_copy &copy = thread->copies[thread->started_copies++ % MAX_COPIES];
    copy = {{}, shared, (unsigned)bytes, thread->groups};
    static const uint4 poison = {~0U, ~0U, ~0U, ~0U};
    move_piece(&copy.data, global, bytes);
    move_piece(shared, &poison, bytes);
}

void commit_copies() {
    thread->groups++;
}

void complete_copies(int pending_groups) {
    for (; thread->completed_copies < thread->started_copies; thread->completed_copies++) {
        const async_copy &copy = thread->copies[thread->completed_copies % MAX_COPIES];
        if (copy.group + pending_groups >= thread->groups)
            break;
        move_piece(copy.target, &copy.data, copy.bytes);
    }
}

} // namespace emulator
