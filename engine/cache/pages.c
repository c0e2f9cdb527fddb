#include "engine/cache/pages.h"

static int owner(const ls_pool *pool, const ls_pages *pages, int index) {
    return (pages->page_offset + index) % ls_pool_cp_size(pool);
}

static int32_t *id_at(const ls_pool *pool, const ls_pages *pages, int index, int table) {
    return &pages->ids[index * ls_pool_tables(pool)->count + table];
}

static int first_held(const ls_pool *pool, const ls_pages *pages, int table) {
    return ls_first_page(ls_pool_tables(pool), table, pages->slid_to);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares `table` */
#define FOR_EACH_TABLE(table, pool)                                                                \
    for (int table = 0; (table) < ls_pool_tables(pool)->count; (table)++)
/* NOLINTEND(bugprone-macro-parentheses) */

static ls_node_key key_at(const ls_pool *pool, const ls_pages *pages, ls_node *parent,
                          const int32_t *tokens, int index) {
    return (ls_node_key){pages->space, parent, tokens + index * LS_PAGE_TOKENS,
                         owner(pool, pages, index)};
}

void ls_pages_begin(const ls_pool *pool, ls_pages *pages, ls_namespace space, const int32_t *tokens,
                    int count) {
    /* Sequences spread over the members, but those that begin alike must agree in order to share.
     */
    int cp_size = ls_pool_cp_size(pool);
    uint64_t hash = space.words[0];
    for (int i = 0; i < LS_MIN(count, LS_PAGE_TOKENS); i++)
        hash = ls_mix(hash + (uint32_t)tokens[i]);
    *pages = (ls_pages){.ids = pages->ids, .page_offset = (int)(hash % cp_size), .space = space};
    for (int cp_rank = 0; count >= LS_PAGE_TOKENS && cp_rank < cp_size; cp_rank++)
        if (ls_index_find(ls_pool_index(pool), (ls_node_key){space, NULL, tokens, cp_rank}))
            pages->page_offset = cp_rank;
}

/* The last page first, so that a prefix is evicted after what follows it. */
static void shorten(ls_pool *pool, ls_pages *pages, int count) {
    for (; pages->count > count; pages->count--)
        FOR_EACH_TABLE (table, pool)
            if (pages->count > first_held(pool, pages, table))
                ls_pool_drop(pool, *id_at(pool, pages, pages->count - 1, table));
    pages->sent = LS_MIN(pages->sent, count);
}

void ls_pages_release(ls_pool *pool, ls_pages *pages) {
    shorten(pool, pages, 0);
    ls_index_leave(ls_pool_index(pool), pages->tip);
    *pages = (ls_pages){.ids = pages->ids};
}

static void slide_to(ls_pool *pool, ls_pages *pages, int position) {
    const ls_tables *tables = ls_pool_tables(pool);
    int end = LS_MIN(ls_first_page(tables, tables->count - 1, position), pages->count);
    for (int i = first_held(pool, pages, tables->count - 1); i < end; i++)
        for (int table = tables->full_tables; table < tables->count; table++)
            ls_pool_drop(pool, *id_at(pool, pages, i, table));
    pages->slid_to = position;
}

void ls_pages_slide(ls_pool *pool, ls_pages *pages) {
    slide_to(pool, pages, pages->tokens);
}

static bool must_copy_last(const ls_pool *pool, const ls_pages *pages) {
    if (pages->tokens % LS_PAGE_TOKENS == 0)
        return false;
    FOR_EACH_TABLE (table, pool)
        if (ls_pool_holders(pool, *id_at(pool, pages, pages->count - 1, table)) > 1)
            return true;
    return false;
}

/* The pages of a window that become free as it slides. */
static int unshared_pages(const ls_pool *pool, const ls_pages *pages, int table) {
    int count = 0;
    for (int i = first_held(pool, pages, table); i < pages->count; i++)
        count += ls_pool_holders(pool, *id_at(pool, pages, i, table)) == 1;
    return count;
}

void ls_pages_subtract_need(const ls_pool *pool, const ls_pages *pages, int end, int *spare) {
    const ls_tables *tables = ls_pool_tables(pool);
    int cp_size = ls_pool_cp_size(pool);
    if (end <= pages->tokens)
        return;
    int first = pages->count - must_copy_last(pool, pages), wanted = ls_pages_for(end) - first;
    for (int table = 0; wanted > 0 && table < tables->count; table++) {
        int count = wanted;
        if (table >= tables->full_tables && wanted > 2)
            count = LS_MIN(wanted,
                           LS_MAX(ls_window_pages(tables) - unshared_pages(pool, pages, table), 1));
        for (int i = 0; i < count && i < cp_size; i++)
            spare[owner(pool, pages, first + i)] -= LS_CEIL_DIV(count - i, cp_size);
    }
}

int ls_pages_reach(const ls_pool *pool, const ls_pages *pages, int end) {
    int first = pages->count - must_copy_last(pool, pages);
    for (int i = first; i < ls_pages_for(end); i++) {
        int taken = ((i - first) / ls_pool_cp_size(pool) + 1) * ls_pool_tables(pool)->count;
        if (taken > ls_pool_ready(pool, owner(pool, pages, i)))
            return LS_MAX(i * LS_PAGE_TOKENS, pages->tokens);
    }
    return end;
}

void ls_pages_extend(ls_pool *pool, ls_pages *pages, int end, ls_moves *copies) {
    int last = pages->count - 1;
    for (int table = 0; pages->tokens % LS_PAGE_TOKENS && table < ls_pool_tables(pool)->count;
         table++) {
        int32_t *id = id_at(pool, pages, last, table), shared = *id;
        if (ls_pool_holders(pool, shared) == 1) {
            ls_pool_forget(pool, shared); /* a former holder may have filled it */
            continue;
        }
        ls_pool_drop(pool, shared);
        *id = ls_pool_take(pool, owner(pool, pages, last));
        copies->moves[copies->count++] = (ls_page_move){shared, *id};
        pages->sent = LS_MIN(pages->sent, last);
    }
    for (; pages->count < ls_pages_for(end); pages->count++)
        FOR_EACH_TABLE (table, pool)
            *id_at(pool, pages, pages->count, table) =
                ls_pool_take(pool, owner(pool, pages, pages->count));
    pages->tokens = end;
}

bool ls_pages_can_share(const ls_pool *pool, const ls_pages *source, int tokens) {
    const ls_tables *tables = ls_pool_tables(pool);
    return tokens <= source->tokens && first_held(pool, source, tables->count - 1) <=
                                           ls_first_page(tables, tables->count - 1, tokens);
}

static bool have_same_page(const ls_pool *pool, const ls_pages *a, const ls_pages *b, int index) {
    FOR_EACH_TABLE (table, pool)
        if (index >= first_held(pool, a, table) &&
            *id_at(pool, a, index, table) != *id_at(pool, b, index, table))
            return false;
    return true;
}

void ls_pages_share(ls_pool *pool, ls_pages *pages, const ls_pages *source, int tokens) {
    slide_to(pool, pages, tokens);
    int count = ls_pages_for(tokens), same = LS_MIN(pages->count, count);
    while (same > 0 && !have_same_page(pool, pages, source, same - 1))
        same--;
    shorten(pool, pages, pages->page_offset == source->page_offset ? same : 0);
    for (; pages->count < count; pages->count++)
        FOR_EACH_TABLE (table, pool)
            if (pages->count >= first_held(pool, pages, table))
                ls_pool_hold(pool, *id_at(pool, pages, pages->count, table) =
                                       *id_at(pool, source, pages->count, table));
    pages->tokens = tokens;
    pages->page_offset = source->page_offset;
}

static void move_tip(ls_pool *pool, ls_pages *pages, ls_node *used, int indexed) {
    ls_index_leave(ls_pool_index(pool), pages->tip);
    pages->tip = used;
    pages->indexed = indexed;
}

void ls_pages_index(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int count) {
    for (int i = pages->indexed; i < LS_MIN(count, pages->tokens) / LS_PAGE_TOKENS; i++) {
        ls_node *node =
            ls_index_use(ls_pool_index(pool), key_at(pool, pages, pages->tip, tokens, i));
        move_tip(pool, pages, node, i + 1);
        FOR_EACH_TABLE (table, pool)
            if (i >= first_held(pool, pages, table))
                ls_pool_record(pool, &node->places[table], *id_at(pool, pages, i, table));
    }
}

/* The pages from the sequence's tip to the end of a longer prefix that the cache can resume. */
typedef struct {
    ls_node *last;
    int first, end;
} leap;

static leap find_leap(const ls_pool *pool, const ls_pages *pages, const int32_t *tokens, int count,
                      bool from_host) {
    const ls_tables *tables = ls_pool_tables(pool);
    leap best = {pages->tip, pages->indexed, pages->indexed};
    int whole_from = 0; /* the windowed tables have no gap from this page on */
    ls_node *node = pages->tip;
    for (int i = best.first; i < count / LS_PAGE_TOKENS; i++) {
        node = ls_index_find(ls_pool_index(pool), key_at(pool, pages, node, tokens, i));
        for (int table = 0; node && table < tables->count; table++) {
            const ls_place *place = &node->places[table];
            if (place->page != LS_NO_PAGE || (from_host && place->host_page != LS_NO_PAGE))
                continue;
            whole_from = i + 1;
            node = table < tables->full_tables ? NULL : node;
        }
        if (!node)
            break;
        if (whole_from <= ls_first_page(tables, tables->count - 1, (i + 1) * LS_PAGE_TOKENS))
            best = (leap){node, best.first, i + 1};
    }
    return best;
}

typedef enum { HOLD, LOAD, DROP, TAKE_OVER } action;

/* Acts on each place that the leap needs, from the last to the first. Returns whether all of them
 * are on the device and can be read in this step. */
static bool for_each_place(ls_pool *pool, ls_pages *pages, leap jump, action what,
                           ls_moves *loads) {
    bool ready = true;
    ls_node *node = jump.last;
    for (int i = jump.end - 1; i >= jump.first; i--, node = node->parent)
        FOR_EACH_TABLE (table, pool) {
            ls_place *place = &node->places[table];
            if (i < ls_first_page(ls_pool_tables(pool), table, jump.end * LS_PAGE_TOKENS))
                continue;
            bool present = place->page != LS_NO_PAGE && !ls_pool_is_arriving(pool, place->page);
            ready &= present;
            if (what == HOLD && present)
                ls_pool_hold(pool, place->page);
            else if (what == DROP && present)
                ls_pool_drop(pool, place->page);
            else if (what == LOAD && place->page == LS_NO_PAGE)
                ls_pool_load(pool, place, loads);
            else if (what == TAKE_OVER)
                *id_at(pool, pages, i, table) = place->page;
        }
    return ready;
}

/* Whether what the leap lacks has room beside the pages that are held. */
static bool has_room(const ls_pool *pool, const ls_pages *pages, leap jump) {
    const ls_tables *tables = ls_pool_tables(pool);
    for (int cp_rank = 0; cp_rank < ls_pool_cp_size(pool); cp_rank++) {
        int room = ls_pool_available(pool, cp_rank);
        const ls_node *node = jump.last;
        for (int i = jump.end - 1; i >= jump.first; i--, node = node->parent)
            for (int table = 0; owner(pool, pages, i) == cp_rank && table < tables->count;
                 table++) {
                int32_t page = node->places[table].page;
                room -= i >= ls_first_page(tables, table, jump.end * LS_PAGE_TOKENS) &&
                        (page == LS_NO_PAGE || ls_pool_holders(pool, page) == 0);
            }
        if (room < 0)
            return false;
    }
    return true;
}

bool ls_pages_catch_up(ls_pool *pool, ls_pages *pages, const int32_t *tokens, int count,
                       ls_moves *loads) {
    if (pages->indexed != pages->tokens / LS_PAGE_TOKENS)
        return true;
    leap jump = find_leap(pool, pages, tokens, count, loads);
    if (loads && !has_room(pool, pages, jump))
        jump = find_leap(pool, pages, tokens, count, false);
    if (jump.end == jump.first)
        return true;
    /* What is there is held meanwhile, so that loading the rest cannot evict it. */
    if (!for_each_place(pool, pages, jump, HOLD, NULL)) {
        for_each_place(pool, pages, jump, LOAD, loads);
        for_each_place(pool, pages, jump, DROP, NULL);
        return false;
    }
    shorten(pool, pages, jump.first); /* a page that it has begun gives way to the finished one */
    slide_to(pool, pages, jump.end * LS_PAGE_TOKENS);
    for_each_place(pool, pages, jump, TAKE_OVER, NULL);
    pages->count = jump.end;
    pages->tokens = jump.end * LS_PAGE_TOKENS;
    jump.last->users++;
    move_tip(pool, pages, jump.last, jump.end);
    return true;
}
