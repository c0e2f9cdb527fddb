#include "engine/runtime/step_upload.h"

/* Keeps only the writes to the penalty state of tokens in this rank's vocabulary shard, and returns
 * how many they are. Their indices, [slot][token][word], are converted in place from the whole
 * vocabulary to the shard. */
static int localise_penalty_writes(const ls_runner *runner, ls_word_write *writes, int count) {
    enum { WORDS = 2 }; /* in an ls_token_penalty */
    const ls_sampling *shard = &runner->sampling;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        uint64_t entry = writes[i].index / WORDS, word = writes[i].index % WORDS;
        uint64_t slot = entry / runner->limits.vocabulary;
        int token = (int)(entry % runner->limits.vocabulary) - shard->first_token;
        if (token >= 0 && token < shard->count)
            writes[kept++] =
                (ls_word_write){(slot * shard->stride + token) * WORDS + word, writes[i].value};
    }
    return kept;
}

/* Converts the scheduler's index in the page tables to this rank's. With context parallelism, the
 * tables of keys and values are narrower here, but those of recurrent states are not. */
static uint64_t local_table_index(const ls_runner *runner, uint64_t index) {
    const ls_step_limits *limits = &runner->limits;
    uint64_t kv_entries = ls_kv_table_entries(limits);
    if (index >= kv_entries)
        return limits->tables.count * runner->pass.page_table_stride + (index - kv_entries);
    uint64_t table_row = index / limits->table_width, entry = index % limits->table_width;
    return table_row * ls_local_table_width(runner) + entry / limits->cp_size;
}

/* Keeps only the page table writes for this rank's pages, converts them in place to its own table
 * and page ids, and returns how many they are. With context parallelism, the scheduler's page p is
 * page p / cp_size on CP rank p % cp_size. */
static int localise_page_writes(const ls_runner *runner, ls_word_write *writes, int count) {
    uint32_t cp_size = runner->limits.cp_size, cp_rank = runner->pass.model->heads.cp_rank;
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (writes[i].value % cp_size == cp_rank)
            writes[kept++] = (ls_word_write){local_table_index(runner, writes[i].index),
                                             writes[i].value / cp_size};
    return kept;
}

/* Keeps only the copies of this rank's pages, converts them in place to its own page ids, and
 * returns how many they are. The scheduler's page p is on context-parallel rank p % cp_size, and a
 * copy never crosses ranks. */
static int localise_moves(const ls_runner *runner, ls_page_move *moves, int count) {
    int cp_size = runner->limits.cp_size, kept = 0;
    for (int i = 0; i < count; i++)
        if (moves[i].from % cp_size == runner->pass.model->heads.cp_rank)
            moves[kept++] = (ls_page_move){moves[i].from / cp_size, moves[i].to / cp_size};
    return kept;
}

void ls_update_pages(ls_device *device, const ls_step *step, const ls_step_shape *counts,
                     int32_t *page_table, ls_page_pool cache, ls_page_pool offload) {
    const ls_kernels *kernels = device->kernels;
    if (counts->page_writes > 0)
        kernels->scatter(device, (uint32_t *)page_table, step->page_writes, counts->page_writes);
    if (counts->copies > 0)
        kernels->copy_pages(device, cache, step->copies, counts->copies);
    if (counts->swap_ins > 0)
        kernels->transfer_pages(device, offload, cache, step->swap_ins, counts->swap_ins);
    if (counts->swap_outs > 0)
        kernels->transfer_pages(device, cache, offload, step->swap_outs, counts->swap_outs);
}

void ls_upload_step(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    const ls_kernels *kernels = device->kernels;
    const ls_sampling *sampling = &runner->sampling;
    ls_step staged = ls_step_at(runner->staged_steps[fence], shape);
    ls_step step = ls_step_at(runner->step, shape);
    ls_step_shape local = {
        .page_writes = localise_page_writes(runner, staged.page_writes, shape->page_writes),
        .penalty_writes =
            localise_penalty_writes(runner, staged.penalty_writes, shape->penalty_writes),
        .copies = localise_moves(runner, staged.copies, shape->copies),
        .swap_ins = localise_moves(runner, staged.swap_ins, shape->swap_ins),
        .swap_outs = localise_moves(runner, staged.swap_outs, shape->swap_outs)};

    kernels->upload(device, runner->step, runner->staged_steps[fence], step.bytes);
    for (int i = 0; i < shape->cleared_slots && sampling->stride > 0; i++)
        kernels->zero(device,
                      sampling->penalty_state + (size_t)staged.cleared_slots[i] * sampling->stride,
                      sampling->stride * sizeof(ls_token_penalty));
    if (local.penalty_writes > 0)
        kernels->scatter(device, (uint32_t *)sampling->penalty_state, step.penalty_writes,
                         local.penalty_writes);
    ls_update_pages(device, &step, &local, runner->page_table, runner->pass.cache, runner->offload);
}

void ls_upload_masks(ls_runner *runner, int fence, const uint32_t *masks, int count) {
    ls_device *device = runner->pass.device;
    const ls_sampling *shard = &runner->sampling;
    size_t whole_words = ls_mask_words(runner->limits.vocabulary);
    size_t stride_words = ls_mask_words(shard->stride);
    uint32_t *staged = runner->staged_masks[fence];
    for (int i = 0; i < count && shard->count > 0; i++)
        memcpy(staged + i * stride_words,
               masks + i * whole_words + ls_mask_words(shard->first_token),
               ls_mask_words(shard->count) * sizeof *masks);
    device->kernels->upload(device, runner->masks, staged, count * stride_words * sizeof *masks);
}
