/* Copies whole KV pages, within the GPU or between it and pinned host memory, and packs one layer's
 * part of some pages for sending.
 *
 * Layout: a page, across all its planes (layers and heads), is cut into pieces of 16 bytes. A
 * thread copies the same few pieces for every move, so the moves keep their order without a
 * barrier. A kernel does this rather than the copy engines, because a page is hundreds of small
 * blocks, and because the list of moves is on the GPU. In packing, a block takes one KV head of one
 * page.
 *
 * Limited by: the bandwidth of the GPU's memory, or of the link to the host. */
#include "kernels/cuda/kernel.cuh"

constexpr int THREADS = 128, THREAD_PIECES = 2, BLOCK_PIECES = THREADS * THREAD_PIECES;
/* These blocks keep 128 KiB in flight, which is two microseconds of PCIe 5. They use no shared
 * memory and few registers, so the step's kernels run beside them on the same SMs. */
constexpr int TRANSFER_BLOCKS = 32;
/* A recurrent state is a hundred pages or more, and one page is too few bytes in flight to keep the
 * GPU's memory busy. */
constexpr int CONCURRENT_COPIES = 4;

/* The address of a piece of page 0. A pool is [plane][page][plane_pieces], so the same piece of
 * page p is p * plane_pieces further on. */
LS_DEVICE uint4 *piece_of_first_page(const ls_page_pool &pool, unsigned plane_pieces,
                                     unsigned piece) {
    return (uint4 *)pool.data + (size_t)(piece / plane_pieces) * pool.pages * plane_pieces +
           piece % plane_pieces;
}

/* Loads up to MOST of the next `left` moves, and returns how many of them can run together: those
 * before the first that reads a page which one of them writes. */
template <int MOST>
LS_DEVICE int next_moves(const ls_page_move *moves, int left, ls_page_move (&next)[MOST]) {
    int count = LS_MIN(left, MOST);
#pragma unroll
    for (int i = 0; i < MOST; i++) {
        next[i] = moves[LS_MIN(i, left - 1)];
#pragma unroll
        for (int earlier = 0; earlier < i; earlier++)
            if (next[i].from == next[earlier].to)
                count = LS_MIN(count, i);
    }
    return count;
}

/* Copies page move.from of the pool `from` to page move.to of the pool `to`, for each move in
 * order. `block_bytes` is the size of a page in one plane. */
template <int CONCURRENT>
static __global__ void __launch_bounds__(THREADS)
    move_pages(ls_page_pool from, ls_page_pool to, const ls_page_move *moves, int count) {
    unsigned plane_pieces = from.block_bytes / sizeof(uint4), pieces = from.planes * plane_pieces;
    for (unsigned first = blockIdx.x * BLOCK_PIECES + threadIdx.x; first < pieces;
         first += gridDim.x * BLOCK_PIECES) {
        uint4 *sources[THREAD_PIECES], *targets[THREAD_PIECES]; /* in page 0 */
#pragma unroll
        for (int i = 0; i < THREAD_PIECES; i++) {
            unsigned piece = LS_MIN(first + i * THREADS, pieces - 1);
            sources[i] = piece_of_first_page(from, plane_pieces, piece);
            targets[i] = piece_of_first_page(to, plane_pieces, piece);
        }
#pragma unroll 1
        for (int done = 0; done < count;) {
            ls_page_move next[CONCURRENT];
            int together = next_moves(moves + done, count - done, next);
            uint4 loaded[CONCURRENT][THREAD_PIECES] = {};
#pragma unroll
            for (int move = 0; move < CONCURRENT; move++)
#pragma unroll
                for (int i = 0; i < THREAD_PIECES; i++)
                    if (move < together)
                        loaded[move][i] = sources[i][(size_t)next[move].from * plane_pieces];
#pragma unroll
            for (int move = 0; move < CONCURRENT; move++)
#pragma unroll
                for (int i = 0; i < THREAD_PIECES; i++)
                    if (move < together && first + i * THREADS < pieces)
                        targets[i][(size_t)next[move].to * plane_pieces] = loaded[move][i];
            done += together;
        }
    }
}

/* The number of thread blocks that cover all the pieces of one page. */
static int thread_blocks_per_page(const ls_page_pool &pool) {
    return LS_CEIL_DIV(pool.planes * pool.block_bytes, BLOCK_PIECES * sizeof(uint4));
}

void ls_cuda_copy_pages(ls_device *device, ls_page_pool pool, const ls_page_move *moves,
                        int count) {
    if (count > 0 && pool.planes > 0)
        launch_serialised(ls_cuda_of(device), {thread_blocks_per_page(pool), THREADS},
                          move_pages<CONCURRENT_COPIES>, pool, pool, moves, count);
}

void ls_cuda_transfer_pages(ls_device *device, ls_page_pool from, ls_page_pool to,
                            const ls_page_move *moves, int count) {
    if (count > 0 && from.planes > 0)
        launch_on_side_stream(ls_cuda_of(device),
                              {LS_MIN(thread_blocks_per_page(from), TRANSFER_BLOCKS), THREADS},
                              move_pages<1>, from, to, moves, count);
}

/* Block (x, y) copies KV head y of page op.pages[x]. */
static __global__ void __launch_bounds__(THREADS) pack_pages(ls_pack_pages op) {
    launch_dependents_and_wait();
    const uint4 *from = (const uint4 *)ls_head_page_at(op.from, blockIdx.y, op.pages[blockIdx.x]);
    uint4 *to = (uint4 *)ls_head_page_at(op.to, blockIdx.y, blockIdx.x);
    unsigned pieces = ls_head_page_bytes(op.from) / sizeof(uint4);
    for (unsigned piece = threadIdx.x; piece < pieces; piece += THREADS)
        to[piece] = from[piece];
}

void ls_cuda_pack_pages(ls_device *device, const ls_pack_pages *op) {
    if (op->count > 0)
        launch(ls_cuda_of(device), {dim3(op->count, op->from.heads), THREADS}, pack_pages, *op);
}
