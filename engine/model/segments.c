/* Attention over one segment of a sequence's keys after another. A single segment gives the output
 * directly. Of several, each gives a partial result (a part) with its log-sum-exp. Whenever the
 * room for parts is full they are merged into the first, and after the last segment all are merged
 * into the output. A span is one sequence's consecutive rows (tokens) in a batch. */
#include "engine/model/segments.h"

void ls_attend_to_segment(ls_segmented_attention *attention, ls_kv kv, ls_range keys) {
    const ls_kernels *kernels = attention->device->kernels;
    bool is_first = keys.first == attention->keys.first;
    bool is_last = keys.first + keys.count == attention->keys.first + attention->keys.count;
    ls_attention op = attention->op;
    op.kv = kv;
    op.sinks = is_first ? op.sinks : NULL; /* so that the merges count them once */
    op.segment_first = keys.first;
    op.segment_keys = keys.count;
    if (is_first && is_last) {
        kernels->attention(attention->device, &attention->batch, &op);
        return;
    }

    ls_vectors parts = ls_row_major_view(attention->parts, op.query_heads,
                                         kv.value_width + LS_LOG_SUM_EXP_ELEMENTS);
    size_t part_stride = attention->batch.row_count * parts.row_stride;
    op.output = parts;
    op.output.data += attention->part_count * part_stride;
    op.with_log_sum_exp = true;
    kernels->attention(attention->device, &attention->batch, &op);
    attention->part_count++;
    if (!is_last && attention->part_count < attention->max_parts)
        return;

    ls_row_span span = attention->batch.host_spans[0];
    ls_vectors merged = is_last ? attention->op.output : parts;
    kernels->merge(attention->device, &(ls_merge){.parts = ls_from_row(parts, span.first_row),
                                                  .part_stride = part_stride,
                                                  .part_count = attention->part_count,
                                                  .rows = span.rows,
                                                  .heads = op.query_heads,
                                                  .width = kv.value_width,
                                                  .output = ls_from_row(merged, span.first_row),
                                                  .with_log_sum_exp = !is_last});
    attention->part_count = 1;
}
