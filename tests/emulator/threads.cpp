/* Runs a grid, one block after another. A block's threads are fibers. A lane runs to its next
 * meeting and hands over to the next lane; a warp runs on alone until it comes to a barrier, which
 * is as far as real warps may drift apart. */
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
    meeting stop;
    unsigned started_copies, landed_copies, groups;
    async_copy copies[MAX_COPIES];
};

struct gpu_block {
    const grid *kernel;
    uint3 index;
    std::unique_ptr<uint4[]> shared;
    bool early;  /* the kernel before has yet to run */
    bool waited; /* for its inputs */
    gpu_thread *threads;
    char *stacks;    /* of the threads, end to end */
    unsigned fibers; /* made so far */
};

viewpoint here;
kernel_work work_done;
static resume_point scheduler;
static gpu_block *block; /* the one that runs */
static gpu_thread *thread;
/* One may hold a kernel's early block while the other runs the kernel before. */
static gpu_block blocks[2];

/* Makes the first live thread from `index` to the end of its warp, or else the scheduler, the one
 * that runs after the jump. */
static inline const resume_point *hand_over(unsigned index, unsigned warp_end) {
    while (index < warp_end && block->threads[index].stop == EXIT)
        index++;
    if (index == warp_end)
        return &scheduler;
    thread = &block->threads[index];
    here.thread_index.x = index;
    return &thread->own;
}

turn end_turn(meeting stop) {
    thread->stop = stop;
    resume_point *own = &thread->own;
    unsigned index = here.thread_index.x;
    return {own, hand_over(index + 1, (index | (WARP - 1)) + 1)};
}

/* A fiber serves one block after another. */
static void thread_main() {
    for (;;) {
        block->kernel->thread();
        meet(EXIT);
    }
}

static void *map_lazily(size_t bytes) {
    void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        fault("out of host memory");
    return memory;
}

static void begin_block(gpu_block &fresh, uint3 index) {
    fresh.index = index;
    fresh.waited = false;
    memset(fresh.shared.get(), 0xff, fresh.kernel->shared_bytes);
    for (unsigned i = 0; i < fresh.kernel->threads.x; i++) {
        gpu_thread &t = fresh.threads[i];
        /* The stacks' tops are staggered, or they would all compete for the same cache sets. */
        if (i == fresh.fibers)
            t.own = first_point<thread_main>(fresh.stacks + fresh.fibers++ * STACK_BYTES,
                                             STACK_BYTES - i % WARP * 448);
        t.stop = BARRIER;
        t.started_copies = t.landed_copies = t.groups = 0;
    }
}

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

/* Where the warp's live lanes stand, or EXIT. */
static meeting common_stop(const gpu_thread *lanes) {
    meeting stop = EXIT;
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

/* To ASan, a warp's stacks are one. */
static inline void run_lanes(unsigned first) {
#ifdef __SANITIZE_ADDRESS__
    void *fake_stack;
    const void *own;
    size_t own_bytes;
    __sanitizer_start_switch_fiber(&fake_stack, block->stacks + first * STACK_BYTES,
                                   WARP * STACK_BYTES);
    __sanitizer_finish_switch_fiber(fake_stack, &own, &own_bytes);
#endif
    jump(&scheduler, hand_over(first, first + WARP));
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(&fake_stack, own, own_bytes);
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
}

static meeting run_warp(unsigned first) {
    meeting stop = common_stop(&block->threads[first]);
    while (stop != EXIT) {
        run_lanes(first);
        stop = common_stop(&block->threads[first]);
        if (stop > WARP_BARRIER)
            break;
        compute(stop);
    }
    return stop;
}

/* Runs the block to its end or, if it is early, until it waits for its inputs. */
static void run_block(gpu_block &running) {
    const grid &kernel = *running.kernel;
    block = &running;
    here = {{}, running.index, kernel.threads, kernel.blocks, (char *)running.shared.get()};
    for (bool live = true, blocked = false; live && !blocked;) {
        live = false;
        for (unsigned first = 0; first < kernel.threads.x; first += WARP) {
            meeting stop = run_warp(first);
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

void run(const grid &kernel, bool started_early) {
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

void wait_for_inputs() {
    block->waited = true;
    if (block->early)
        meet(INPUTS);
}

void check_shared(const void *memory, size_t bytes) {
    size_t offset = (uintptr_t)memory - (uintptr_t)here.shared;
    if (offset % bytes || offset >= block->kernel->shared_bytes)
        fault("a misaligned or stray access at byte %zd of shared memory", offset);
}

/* With its size known, each is one instruction. */
static void move_piece(void *to, const void *from, size_t bytes) {
    if (bytes == sizeof(uint4))
        *(uint4 *)to = *(const uint4 *)from;
    else
        *(uint32_t *)to = *(const uint32_t *)from;
}

/* A copy reads at once, and its target holds NaN until it lands: the worst case on both sides. */
void start_copy(void *shared, const void *global, size_t bytes) {
    check_shared(shared, bytes);
    if ((uintptr_t)global & (bytes - 1))
        fault("an asynchronous copy from a misaligned address");
    if (thread->started_copies - thread->landed_copies == MAX_COPIES)
        fault("a thread has more than %d copies in flight", MAX_COPIES);
    if (thread->started_copies == thread->landed_copies)
        thread->started_copies = thread->landed_copies = 0;
    async_copy &copy = thread->copies[thread->started_copies++ % MAX_COPIES];
    copy = {{}, shared, (unsigned)bytes, thread->groups};
    static const uint4 poison = {~0U, ~0U, ~0U, ~0U};
    move_piece(&copy.data, global, bytes);
    move_piece(shared, &poison, bytes);
}

void commit_copies() {
    thread->groups++;
}

void land_copies(int pending_groups) {
    for (; thread->landed_copies < thread->started_copies; thread->landed_copies++) {
        const async_copy &copy = thread->copies[thread->landed_copies % MAX_COPIES];
        if (copy.group + pending_groups >= thread->groups)
            break;
        move_piece(copy.target, &copy.data, copy.bytes);
    }
}

} // namespace emulator
