/* Lets a prefill kernel that reads only bf16 attend to an 8-bit cache. The pages that the spans see
 * are dequantised (widened) into scratch memory, for as many KV heads at a time as fit there, and
 * the kernel reads that copy. A span is one sequence's chunk of the batch. The mma.sync kernel
 * reads the cache itself instead if few queries would share each widened key, or if one KV head of
 * one span does not fit.
 *
 * Layout: a warp widens one page of one KV head, and a lane one token's part of every other tile.
 * The scratch holds a page table, the widened pages as [KV head][page], and any partial results.
 *
 * Limited by: bandwidth, at three bytes for each element. */
#include "kernels/cuda/prefill_plan.cuh"

/* Widens the `pages` pages that the batch's prefill spans see, from op.kv into `widened`, where
 * they are consecutive. Unwritten tokens may become NaN, as they may be in any cache. */
static __global__ void __launch_bounds__(THREADS)
    widen_pages(ls_batch batch, ls_attention op, ls_kv widened, int32_t *widened_table, int pages) {
    launch_dependents_and_wait();
    int index = blockIdx.x * WARPS + warp_index(), kv_head = blockIdx.y;
    if (index >= pages)
        return;
    const ls_row_span *spans = batch.spans + batch.decode_spans;
    span_position place =
        find_span(spans, batch.span_count - batch.decode_spans, index,
                  [&](const ls_row_span &other) { return span_pages(batch, op, other); });
    const ls_row_span &span = spans[place.span];
    int first_page = keys_of_rows(batch, op, span).first / LS_PAGE_TOKENS;
    int page = page_table_of(batch, span.slot)[first_page + index - place.work_before];
    if (kv_head == 0 && lane_index() == 0)
        widened_table[index] = index;

    int token = lane_index() % TILE;
    auto widen = [&](auto widen_part, char *to, const char *from, int width) {
        uint32_t scale = scale_pair(from, width, token);
        for (int column = lane_index() - token; column < width; column += WARP)
            widen_part(to, from, width, byte_format_of(op.kv.type), token, column, scale);
    };
    widen(widen_token<true>, ls_head_page_at(widened, kv_head, index),
          ls_head_page_at(op.kv, kv_head, page), op.kv.key_width);
    widen(widen_token<false>, page_values(widened, kv_head, index),
          page_values(op.kv, kv_head, page), op.kv.value_width);
}

/* The part of the operation that reads `count` KV heads from `first` on. */
static ls_attention for_kv_heads(ls_attention op, int first, int count) {
    int first_head = query_heads_of_kv_head(op, first).first;
    op.query_heads = query_heads_of_kv_head(op, first + count - 1).end - first_head;
    op.group_offset = first == 0 ? op.group_offset : 0;
    op.queries.data = ls_vector_at(op.queries, 0, first_head);
    op.output.data = ls_vector_at(op.output, 0, first_head);
    op.sinks = op.sinks ? op.sinks + first_head : nullptr;
    op.kv.data = ls_head_page_at(op.kv, first, 0);
    op.kv.heads = count;
    return op;
}

/* Widening a key is estimated to cost what wgmma saves over mma.sync on this many queries. */
constexpr int BREAK_EVEN_QUERIES = 256;
/* So few pages take too little time for the choice to matter. */
constexpr int NEGLIGIBLE_PAGES = 64;

void ls_cuda_run_widened_prefill(ls_cuda *cuda, const ls_batch &batch, const ls_attention &op,
                                 const prefill_kernel &kernel) {
    int pages = 0;
    int64_t page_query_pairs = 0;
    for (int i = batch.decode_spans; i < batch.span_count; i++) {
        int own_pages = span_pages(batch, op, batch.host_spans[i]);
        pages += own_pages;
        page_query_pairs += (int64_t)own_pages * batch.host_spans[i].rows * largest_gqa_group(op);
    }
    bool widening_is_faster =
        pages > 0 && page_query_pairs >= (int64_t)BREAK_EVEN_QUERIES * (pages - NEGLIGIBLE_PAGES);

    size_t table_bytes = ls_aligned_bytes(pages, sizeof(int32_t));
    ls_kv widened = op.kv;
    widened.type = LS_KV_BF16;
    widened.page_stride_bytes = ls_head_page_bytes(widened);
    widened.head_stride_bytes = pages * widened.page_stride_bytes;
    /* A quarter of the scratch is left for the partial results of splits. */
    size_t room_bytes = cuda->scratch_bytes / 4 * 3;
    bool one_head_fits = table_bytes + widened.head_stride_bytes <= room_bytes;

    int spans = batch.span_count - batch.decode_spans;
    if (widening_is_faster && !one_head_fits && spans > 1) {
        ls_batch first_half = batch, second_half = batch;
        first_half.span_count = second_half.decode_spans = batch.decode_spans + spans / 2;
        ls_cuda_run_widened_prefill(cuda, first_half, op, kernel);
        ls_cuda_run_widened_prefill(cuda, second_half, op, kernel);
        return;
    }
    if (!widening_is_faster || !one_head_fits)
        return ls_cuda_run_prefill(cuda, batch, op, ls_cuda_mma_prefill_kernel(cuda, op.kv));

    int kv_heads = used_kv_heads(op);
    int fitting = LS_MIN((room_bytes - table_bytes) / widened.head_stride_bytes, (size_t)kv_heads);
    int passes = LS_CEIL_DIV(kv_heads, fitting);
    int32_t *table = (int32_t *)cuda->scratch;
    ls_batch widened_batch = batch;
    widened_batch.page_table = table;
    widened.data = cuda->scratch + table_bytes;
    for (int pass = 0; pass < passes; pass++) {
        int first = kv_heads * pass / passes;
        widened.heads = kv_heads * (pass + 1) / passes - first;
        ls_attention part = for_kv_heads(op, first, widened.heads);
        launch(cuda, {dim3(LS_CEIL_DIV(pages, WARPS), widened.heads), THREADS}, widen_pages,
               without_host_spans(&batch), part, widened, table, pages);
        part.kv = widened;
        ls_cuda_run_prefill(cuda, widened_batch, part, kernel,
                            table_bytes + widened.heads * widened.head_stride_bytes);
    }
}
