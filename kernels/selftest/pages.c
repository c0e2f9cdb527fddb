/* Checks `copy_pages` and `transfer_pages` against the same moves made one by one on the host. A
 * move copies one KV page over another. A pool is an array of [plane][page] blocks, where a plane
 * belongs to one KV head, and a move copies one block in every plane. Staging is host memory that
 * the device can copy to and from. */
#include "kernels/selftest/checks.h"
#include "kernels/selftest/harness.h"

/* A page pool, with a host copy of what it should hold. */
typedef struct {
    ls_page_pool pool;
    char *expected;
    bool in_staging; /* the pool is in staging, not on the device */
} mirrored_pool;

typedef struct {
    int planes, pages;
    size_t block_bytes;
    int moves;
} move_case;

/* With many moves among few pages, most of them read or overwrite what an earlier one touched. */
static const move_case cases[] = {
    /* Planes, pages, bytes in a block, moves. */
    {1, 2, 32, 1},  {3, 9, 608, 0},    {3, 9, 608, 3},    {2, 5, 1024, 40},
    {70, 4, 96, 9}, {1, 300, 32, 270}, {2, 6, 16384, 12}, {5, 7, 4416, 12},
};

static size_t total_bytes(ls_page_pool pool) {
    return pool.block_bytes * pool.planes * pool.pages;
}

static mirrored_pool random_pool(const move_case *c, int pages, bool in_staging) {
    mirrored_pool p = {.pool = {.planes = c->planes, .pages = pages, .block_bytes = c->block_bytes},
                       .in_staging = in_staging};
    size_t bytes = total_bytes(p.pool);
    p.expected = (char *)random_words(bytes / sizeof(uint32_t));
    p.pool.data = in_staging ? memcpy(staging_array(bytes, 1), p.expected, bytes)
                             : uploaded(p.expected, bytes, 1);
    return p;
}

static char *expected_block(const mirrored_pool *p, int plane, int page) {
    return p->expected + ((size_t)plane * p->pool.pages + page) * p->pool.block_bytes;
}

/* Chooses random moves, applies them to the expected contents, and returns them in device memory.
 * The destination's last page is never written. */
static const ls_page_move *random_moves(const mirrored_pool *from, mirrored_pool *to, int count) {
    ls_page_move *moves = host_array(count, sizeof *moves);
    for (ls_page_move *move = moves; move < moves + count; move++) {
        do
            *move = (ls_page_move){.from = random_between(0, from->pool.pages - 1),
                                   .to = random_between(0, to->pool.pages - 2)};
        while (from == to && move->from == move->to);
        for (int plane = 0; plane < to->pool.planes; plane++)
            memcpy(expected_block(to, plane, move->to), expected_block(from, plane, move->from),
                   to->pool.block_bytes);
    }
    return uploaded(moves, count, sizeof *moves);
}

/* Checks that every block of the pool equals its expected contents. */
static void check_pool(const mirrored_pool *p) {
    size_t block_bytes = p->pool.block_bytes;
    const char *actual =
        p->in_staging ? p->pool.data : downloaded(p->pool.data, total_bytes(p->pool), 1);
    for (int i = 0; i < p->pool.planes * p->pool.pages; i++)
        expect(memcmp(actual + i * block_bytes, p->expected + i * block_bytes, block_bytes) == 0,
               "page %d of plane %d is wrong %s", i % p->pool.pages, i / p->pool.pages,
               p->in_staging ? "in staging" : "on the device");
}

static void begin_move_case(const char *name, const move_case *c) {
    begin_case("%s: %d moves in %d planes of %d blocks of %zu bytes", name, c->moves, c->planes,
               c->pages, c->block_bytes);
    set_up_workspace((ls_limits){0});
}

/* The moves of one call must take effect one after another, even if they touch the same pages. */
void copy_pages_keeps_order(void) {
    for (const move_case *c = cases; c < cases + LS_COUNT(cases); c++) {
        begin_move_case("copy_pages", c);
        mirrored_pool cache = random_pool(c, c->pages, /* in_staging */ false);
        RUN(copy_pages, cache.pool, random_moves(&cache, &cache, c->moves), c->moves);
        check_pool(&cache);
        end_case();
    }
}

/* Offloads and reloads pages in five rounds of moves, each of which depends on the one before. A
 * transfer must start after all earlier work, and `join_transfers` must make later work wait for
 * the transfers. */
void transfer_pages_keeps_order(void) {
    for (const move_case *c = cases; c < cases + LS_COUNT(cases); c++) {
        begin_move_case("transfer_pages", c);
        mirrored_pool cache = random_pool(c, c->pages, /* in_staging */ false);
        mirrored_pool offload = random_pool(c, c->pages + 3, /* in_staging */ true);
        const ls_page_move *copies = random_moves(&cache, &cache, c->moves);
        const ls_page_move *stores = random_moves(&cache, &offload, c->moves);
        const ls_page_move *loads = random_moves(&offload, &cache, c->moves);
        const ls_page_move *later_stores = random_moves(&cache, &offload, c->moves);
        const ls_page_move *later_copies = random_moves(&cache, &cache, c->moves);
        RUN(copy_pages, cache.pool, copies, c->moves);
        RUN(transfer_pages, cache.pool, offload.pool, stores, c->moves);
        RUN(transfer_pages, offload.pool, cache.pool, loads, c->moves);
        RUN(transfer_pages, cache.pool, offload.pool, later_stores, c->moves);
        device->kernels->join_transfers(device);
        RUN(copy_pages, cache.pool, later_copies, c->moves);
        device->kernels->join_transfers(device); /* no transfer is pending */
        wait_for_device();
        check_pool(&offload);
        check_pool(&cache);
        end_case();
    }
}
