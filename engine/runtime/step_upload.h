/* Copies what a step needs from pinned host memory to this rank's device. The scheduler writes for
 * all ranks, with global page and token ids, so each rank first picks out its own share. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_STEP_UPLOAD_H
#define LOCKSTEP_ENGINE_RUNTIME_STEP_UPLOAD_H

#include "engine/runtime/runner.h"

/* The width of this rank's page table: with context parallelism, its share of the longest sequence.
 */
static inline int ls_local_table_width(const ls_runner *runner) {
    return LS_CEIL_DIV(runner->limits.table_width, runner->limits.cp_size);
}

/* Uploads the step in staged_steps[fence], and launches what must precede its forward pass: updates
 * of the page table and the penalty state, copy-on-write page copies, and transfers to and from the
 * offload pool. */
void ls_upload_step(ls_runner *runner, int fence, const ls_step_shape *shape);
/* Uploads this rank's shard of `count` masks over the whole vocabulary. */
void ls_upload_masks(ls_runner *runner, int fence, const uint32_t *masks, int count);

/* The part of ls_upload_step that applies an uploaded step's lists, of which `counts` has the
 * lengths, to one page table and cache. */
void ls_update_pages(ls_device *device, const ls_step *step, const ls_step_shape *counts,
                     int32_t *page_table, ls_page_pool cache, ls_page_pool offload);

#endif
