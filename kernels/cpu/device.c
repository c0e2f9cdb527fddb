/* The CPU as a device: its memory, the operations that need no vector instructions, and the choice
 * of a kernel set (the kernels compiled for one instruction set). */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/host.h"
#include "base/process.h"
#include "kernels/cpu/cpu.h"

void ls_portable_fill(ls_kernels *);
void ls_avx2_fill(ls_kernels *);
void ls_avx512_fill(ls_kernels *);
void ls_avx512_bf16_fill(ls_kernels *);

typedef struct {
    const char *name;
    void (*fill)(ls_kernels *);
    float
        flops_per_byte; /* on two cores of an EPYC; more cores share the bandwidth, and have more */
} kernel_set_entry;

/* Fastest first. A processor that supports one set also supports all the later ones. */
static const kernel_set_entry kernel_sets[] = {
#ifdef __x86_64__
    {"AVX-512 BF16", ls_avx512_bf16_fill, 10},
    {"AVX-512", ls_avx512_fill, 5},
    {"AVX2", ls_avx2_fill, 3},
#endif
    {"portable", ls_portable_fill, 1},
};

/* Returns the index in `kernel_sets` of the fastest set that this processor supports. */
static int fastest_supported_set(void) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return 3; /* portable */
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl"))
        return 2; /* AVX2 */
    if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_supports("avx512vbmi") ||
        !__builtin_cpu_supports("avx512vnni"))
        return 1; /* AVX-512 */
#endif
    return 0;
}

const char *ls_cpu_kernel_set(int index) {
    index += fastest_supported_set();
    return index < LS_COUNT(kernel_sets) ? kernel_sets[index].name : NULL;
}

static size_t available_bytes(ls_device *device) {
    (void)device;
    return ls_available_host_bytes();
}

/* Large allocations use huge pages, which avoid most TLB misses when streaming the weights and the
 * KV cache. Others are aligned to 256 bytes, as on a GPU. */
static void *allocate(ls_device *device, size_t bytes, ls_error *error) {
    (void)device;
    const size_t huge_page_bytes = 2 << 20;
    bool huge = bytes >= huge_page_bytes;
    void *memory = NULL;
    int status = posix_memalign(&memory, huge ? huge_page_bytes : 256, LS_MAX(bytes, 1));
    if (status != 0) {
        ls_error_set(error, "cannot allocate %s: %s", ls_size(bytes).text, strerror(status));
        return NULL;
    }
    if (huge)
        madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

static void release(ls_device *device, void *memory, size_t bytes) {
    (void)device;
    (void)bytes;
    free(memory);
}

static void copy(ls_device *device, void *to, const void *from, size_t bytes) {
    (void)device;
    memcpy(to, from, bytes);
}

static void zero(ls_device *device, void *memory, size_t bytes) {
    (void)device;
    memset(memory, 0, bytes);
}

/* Returns the floats to reserve for attention's split-KV results: enough to split one decode
 * token's largest group of query heads among 64 threads. Each head has an output vector, a maximum
 * and a sum. At least 2^20 floats are reserved in any case. */
static size_t split_kv_floats(const ls_limits *limits) {
    size_t floats_per_split =
        (size_t)LS_MIN(limits->query_heads, MAX_TILE_QUERIES) * (2 + limits->head_width);
    return LS_MAX(64 * floats_per_split, (size_t)1 << 20);
}

/* Returns the size of the operations' scratch memory. They run one at a time, so it is the largest
 * of three needs: `linear`'s packed input, attention's task list and split-KV results, and the
 * activations of `experts`, which takes `wave_rows` rows at once. */
size_t ls_cpu_workspace_bytes(const ls_limits *limits) {
    size_t rows = LS_ROUND_UP(limits->rows, PANEL_ROWS_MULTIPLE);
    size_t linear_bytes = LS_MIN(rows, BLOCK_TOKENS) * limits->matrix_columns * sizeof(float);

    size_t tasks = (size_t)limits->rows * limits->query_heads + MAX_SPLITS;
    size_t attention_bytes = split_kv_floats(limits) * sizeof(float) + tasks * TASK_BYTES;

    size_t wave_rows = ls_cpu_wave_rows(limits->rows, limits->top_k);
    /* All the normalised tokens, a wave's gated activations, and its packed rows. */
    int packed_columns =
        LS_MAX(limits->matrix_columns, LS_MAX(limits->hidden, limits->expert_width));
    size_t activations =
        rows * limits->hidden + wave_rows * (limits->expert_width + packed_columns);
    size_t experts_bytes =
        activations * sizeof(float) + rows * limits->top_k * sizeof(ls_routed_expert);
    return LS_MAX(LS_MAX(linear_bytes, attention_bytes), limits->top_k ? experts_bytes : 0);
}

static void use_workspace(ls_device *device, void *workspace, const ls_limits *limits) {
    device->deterministic = limits->deterministic;
    ((ls_cpu *)device)->workspace = workspace;
    ((ls_cpu *)device)->split_kv_floats = split_kv_floats(limits);
}

/* Fences have nothing to wait for, since every operation is synchronous. */
static void signal_fence(ls_device *device, int fence) {
    (void)device;
    (void)fence;
}

/* Always succeeds at once, since every operation is synchronous and none can fail. */
static bool wait_for_fence(ls_device *device, int fence, ls_error *error) {
    (void)device;
    (void)fence;
    (void)error;
    return true;
}

/* Adds the nanoseconds since the time in *last_reading_ns to *total_ns, and sets *last_reading_ns
 * to now. */
static void add_elapsed_time(ls_device *device, uint64_t *last_reading_ns, uint64_t *total_ns) {
    (void)device;
    uint64_t now = (uint64_t)(1e9 * ls_seconds());
    *total_ns += now - *last_reading_ns;
    *last_reading_ns = now;
}

/* Applies sparse updates to an array of 32-bit words, such as the page table. */
static void scatter(ls_device *device, uint32_t *words, const ls_word_write *writes, int count) {
    (void)device;
    for (int i = 0; i < count; i++)
        memcpy(words + writes[i].index, &writes[i].value, sizeof *words);
}

typedef struct {
    ls_page_pool from, to;
    const ls_page_move *moves;
    int count;
} move_job;

/* Returns the address of a page in a KV pool, which is laid out as [plane][page]. A plane holds one
 * KV head of one or more layers, and `block_bytes` is one page's size in it. */
static char *page_in_plane(ls_page_pool pool, size_t plane, int page) {
    return (char *)pool.data + (plane * pool.pages + page) * pool.block_bytes;
}

/* Performs all the job's page copies, in order, within one plane (one KV head's part of the
 * pool). */
static void copy_pages_in_plane(const void *context, int plane) {
    const move_job *job = context;
    for (const ls_page_move *move = job->moves; move < job->moves + job->count; move++)
        memmove(page_in_plane(job->to, plane, move->to),
                page_in_plane(job->from, plane, move->from), job->to.block_bytes);
}

/* Copies KV pages between two pools. Threads take whole planes, which are the KV heads' parts. */
static void transfer_pages(ls_device *device, ls_page_pool from, ls_page_pool to,
                           const ls_page_move *moves, int count) {
    ls_cpu_parallel_for(device, /* use_threads */ true, to.planes, copy_pages_in_plane,
                        &(move_job){from, to, moves, count});
}

static void copy_pages(ls_device *device, ls_page_pool pool, const ls_page_move *moves, int count) {
    transfer_pages(device, pool, pool, moves, count);
}

/* There is nothing to wait for, since `transfer_pages` is synchronous. */
static void join_transfers(ls_device *device) {
    (void)device;
}

static void close_device(ls_device *device) {
    free(((ls_cpu *)device)->pool);
    free(device);
}

ls_device *ls_cpu_open(const char *kernel_set, int threads, ls_error *error) {
    int index = fastest_supported_set();
    while (kernel_set && strcmp(kernel_set, kernel_sets[index].name) != 0) {
        index++;
        if (index == LS_COUNT(kernel_sets)) {
            ls_error_set(
                error,
                "this processor has no kernel set \"%s\"; the fastest that it supports is \"%s\"",
                kernel_set, ls_cpu_kernel_set(0));
            return NULL;
        }
    }
    ls_cpu *cpu = ls_alloc(1, sizeof *cpu);
    cpu->threads = threads;
    cpu->pool = ls_thread_pool_create(threads);
    cpu->kernels = (ls_kernels){.close = close_device,
                                .available_bytes = available_bytes,
                                .total_bytes = available_bytes,
                                .allocate = allocate,
                                .release = release,
                                .allocate_staging = allocate,
                                .release_staging = release,
                                .upload = copy,
                                .download = copy,
                                .zero = zero,
                                .workspace_bytes = ls_cpu_workspace_bytes,
                                .use_workspace = use_workspace,
                                .signal = signal_fence,
                                .wait = wait_for_fence,
                                .with_threads = ls_cpu_with_threads,
                                .scatter = scatter,
                                .clock = add_elapsed_time,
                                .route = ls_cpu_route,
                                .join_columns = ls_cpu_join_columns,
                                .pack_pages = ls_cpu_pack_pages,
                                .copy_pages = copy_pages,
                                .transfer_pages = transfer_pages,
                                .join_transfers = join_transfers};
    kernel_sets[index].fill(&cpu->kernels);
    cpu->base.kernels = &cpu->kernels;
    cpu->base.flops_per_byte = kernel_sets[index].flops_per_byte;
    snprintf(cpu->base.name, sizeof cpu->base.name, "%s, %d thread%s", kernel_sets[index].name,
             threads, threads == 1 ? "" : "s");
    return &cpu->base;
}
