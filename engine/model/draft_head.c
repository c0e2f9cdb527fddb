/* The equations of the two kinds of draft head. Both take a token's embedding e and a hidden state
 * h, and join them as j = [norm(e), norm(h)]. For the first draft, h comes from the target. For
 * each later one, it is the h' of the draft before.
 *
 *                        EAGLE-3                              MTP
 *     from the target    h = W_fc [x of three layers]         h = norm(x of the last layer)
 *     input              x = h, but the first W_qkv reads j   x = W_eh j
 *     layers and logits  as in forward.c                      as in forward.c
 *     output             h' = x                               h' = norm(x)
 *
 * Settings in an EAGLE-3 head's config add norms: on W_fc's input, as a whole (norm_before_fc) or
 * layer by layer (fc_norm); on x = h (norm_before_residual); and on h' (norm_output). */
#include "engine/model/draft_head.h"

#include "engine/model/embedding.h"
#include "engine/model/forward.h"
#include "engine/model/sublayer.h"

static void copy_rows(const ls_pass *pass, ls_copy_rows op) {
    pass->device->kernels->copy_rows(pass->device, &op);
}

/* Describes output = norm(input) for rows of the residual's width that lie without gaps. */
static ls_copy_rows dense_copy(const ls_pass *pass, int rows, const float *input, ls_norm norm,
                               float *output) {
    int hidden = ls_padded_hidden(pass);
    return (ls_copy_rows){.input = input,
                          .output = output,
                          .input_stride = hidden,
                          .output_stride = hidden,
                          .count = rows,
                          .columns = hidden,
                          .norm = norm};
}

/* Returns the width of a row of `target_states`. */
static int target_columns(const ls_model *model) {
    return model->config->draft_head.target_layer_count * model->target->head.columns;
}

/* With sequence parallelism a rank has only some rows of the residual. The others are left as
 * zeros, for hidden_states_of_target to sum. */
void ls_export_to_draft_head(ls_micro_batches *micro_batches, int index) {
    const ls_pass *target = micro_batches->items[0].pass, *head = target->draft_head;
    if (!head)
        return;
    const ls_draft_head_config *config = &head->model->config->draft_head;
    size_t columns = target_columns(head->model);
    ls_norm norm = config->kind == LS_MTP_HEAD ? target->model->final_norm : LS_NO_NORM;
    LS_FOR_EACH_MICRO_BATCH (x, micro_batches) {
        if (index == 0 && x->is_sequence_parallel)
            target->device->kernels->zero(target->device,
                                          head->target_states + x->rows.first * columns,
                                          x->rows.count * columns * sizeof(float));
        float *part = head->target_states + x->own_rows.first * columns;
        for (int i = 0; i < config->target_layer_count; i++, part += ls_padded_hidden(target)) {
            if (config->target_layers[i] != index)
                continue;
            ls_await_communication(x);
            ls_copy_rows op = dense_copy(target, x->own_rows.count, ls_own_residual(x), norm, part);
            op.output_stride = (int)columns;
            copy_rows(target, op);
        }
    }
}

/* fused_states = W_fc [x of the target's layers] */
static void fuse_target_layers(const ls_pass *pass, int rows) {
    const ls_draft_head_weights *weights = &pass->model->draft_head;
    int columns = target_columns(pass->model);
    for (int i = 0; i < LS_MAX_TARGET_LAYERS && weights->fc_norms[i].gain; i++) {
        float *part = pass->target_states + i * ls_padded_hidden(pass->target);
        ls_copy_rows op = dense_copy(pass->target, rows, part, weights->fc_norms[i], part);
        op.input_stride = op.output_stride = columns;
        copy_rows(pass, op);
    }
    ls_run_linear(pass, (ls_linear){.weights = weights->projection,
                                    .tokens = rows,
                                    .norm = weights->input_norm,
                                    .residual = pass->target_states,
                                    .residual_stride = columns,
                                    .output = pass->fused_states});
}

/* Returns h, [row][hidden], for the rows of the target's latest pass. */
static const float *hidden_states_of_target(const ls_pass *pass, const ls_batch *batch) {
    float *h = pass->target_states;
    if (pass->model->config->draft_head.kind == LS_EAGLE3_HEAD) {
        fuse_target_layers(pass, batch->row_count);
        h = pass->fused_states;
    }
    if (ls_split_batch(pass->target, batch).items[0].is_sequence_parallel)
        ls_sum_over_ranks(pass->target, h, (size_t)batch->row_count * ls_padded_hidden(pass));
    return h;
}

void ls_run_on_joined_inputs(const ls_pass *pass, ls_linear op) {
    op.residual = pass->joined_inputs;
    op.residual_stride = 2 * ls_padded_hidden(pass);
    ls_run_linear(pass, op);
}

/* Writes j and the first x. `h_rows` lists each row's place in `h`; NULL stands for 0, 1, 2, ... */
static void take_inputs(const ls_pass *pass, const ls_batch *batch, const float *h,
                        const int32_t *h_rows) {
    const ls_draft_head_config *config = &pass->model->config->draft_head;
    const ls_draft_head_weights *weights = &pass->model->draft_head;
    int rows = batch->row_count, hidden = ls_padded_hidden(pass);
    float *x = pass->residual, *j = pass->joined_inputs;
    ls_compute_rope_tables(pass, batch);
    /* The embedding is sharded as the target's is, even where the head's layers are not. */
    ls_look_up_tokens(pass, batch, pass->model->embedding, /*scale=*/1, x);
    ls_sum_over_ranks(pass->target, x, (size_t)rows * hidden);

    ls_copy_rows first_half = dense_copy(pass, rows, x, weights->embedding_norm, j);
    ls_copy_rows second_half = dense_copy(pass, rows, h, weights->hidden_norm, j + hidden);
    first_half.output_stride = second_half.output_stride = 2 * hidden;
    second_half.input_rows = h_rows;
    copy_rows(pass, first_half);
    copy_rows(pass, second_half);

    if (config->kind == LS_MTP_HEAD) {
        ls_run_on_joined_inputs(
            pass, (ls_linear){.weights = weights->projection, .tokens = rows, .output = x});
        return;
    }
    ls_copy_rows start = dense_copy(
        pass, rows, h, config->norm_before_residual ? weights->hidden_norm : LS_NO_NORM, x);
    start.input_rows = h_rows;
    copy_rows(pass, start);
}

static void keep_states(const ls_pass *pass, int rows, const float *h, ls_norm norm,
                        ls_kept_states kept) {
    ls_copy_rows op = dense_copy(pass, rows, h, norm, kept.states);
    op.output_rows = kept.write;
    copy_rows(pass, op);
}

void ls_draft_head_follow(const ls_pass *pass, const ls_batch *batch, ls_kept_states kept) {
    const float *h = hidden_states_of_target(pass, batch);
    keep_states(pass, batch->row_count, h, LS_NO_NORM, kept);
    take_inputs(pass, batch, h, /*h_rows=*/NULL);
    ls_micro_batches whole = ls_unsplit_batch(pass, batch->row_count);
    ls_run_layers_into_cache(&whole, batch);
}

void ls_draft_head_predict(const ls_pass *pass, const ls_batch *batch, ls_kept_states kept) {
    const ls_model *model = pass->model;
    take_inputs(pass, batch, kept.states, kept.read);
    ls_micro_batches whole = ls_unsplit_batch(pass, batch->row_count);
    ls_run_layers(&whole, batch, /*sample_rows=*/NULL, batch->row_count);
    keep_states(pass, batch->row_count, pass->residual,
                model->config->draft_head.norm_output ? model->final_norm : LS_NO_NORM, kept);
}

/* Without a checkpoint, the config says what to expect. */
bool ls_borrows_embedding(const ls_model *model) {
    const ls_config *config = model->config;
    if (config->draft_head.kind != LS_EAGLE3_HEAD)
        return config->draft_head.kind == LS_MTP_HEAD;
    if (!model->specs.checkpoint || config->hidden != config->draft_head.target_hidden)
        return !config->draft_head.has_own_embedding;
    return !ls_has_module(&model->specs, config->names->embedding);
}

/* Adds EAGLE-3's W_fc and the norms before it, which lie outside the layers. */
static void add_fusion(ls_layout_builder *builder) {
    static const char *const fc_norms[LS_MAX_TARGET_LAYERS] = {
        "fc_norm.0", "fc_norm.1", "fc_norm.2", "fc_norm.3",
        "fc_norm.4", "fc_norm.5", "fc_norm.6", "fc_norm.7"};
    const ls_config *config = builder->model->config;
    const ls_draft_head_config *head = &config->draft_head;
    ls_draft_head_weights *weights = &builder->model->draft_head;
    ls_tensor_slice inputs = ls_joined_slice(head->target_hidden, head->target_layer_count);
    for (int i = 0; head->fc_norm && i < head->target_layer_count; i++)
        weights->fc_norms[i] = ls_add_norm(builder, fc_norms[i], head->target_hidden);
    if (head->norm_before_fc)
        weights->input_norm = ls_add_norm(builder, "input_norm", inputs.full_size);
    weights->projection = ls_add_matrix(
        builder, LS_SPEC_FROM({head->names->projection, ls_unsharded_slice(config->hidden)}),
        inputs, LS_LINEAR_LAYER);
}

void ls_add_draft_head_inputs(ls_layout_builder *builder) {
    const ls_config *config = builder->model->config;
    const ls_draft_head_names *names = config->draft_head.names;
    ls_draft_head_weights *weights = &builder->model->draft_head;
    if (config->draft_head.kind == LS_EAGLE3_HEAD)
        add_fusion(builder);
    builder->layer = ls_layer_of_head_modules(config);
    weights->embedding_norm = ls_add_norm(builder, names->embedding_norm, config->hidden);
    weights->hidden_norm = ls_add_norm(builder, names->hidden_norm, config->hidden);
    if (config->draft_head.kind == LS_MTP_HEAD)
        weights->projection = ls_add_matrix(
            builder, LS_SPEC_FROM({names->projection, ls_unsharded_slice(config->hidden)}),
            ls_joined_slice(config->hidden, 2), LS_LINEAR_LAYER);
}

void ls_lay_out_draft_head(ls_pass *pass, size_t rows, ls_arena *arena) {
    bool fuses = pass->model->config->draft_head.kind == LS_EAGLE3_HEAD;
    LS_ARENA_ALLOC(arena, pass->target_states, rows * target_columns(pass->model));
    LS_ARENA_ALLOC(arena, pass->fused_states, fuses ? rows * ls_padded_hidden(pass) : 0);
    LS_ARENA_ALLOC(arena, pass->joined_inputs, rows * 2 * ls_padded_hidden(pass));
}
