#include "engine/model/attention.h"

static int hidden_of(const ls_pass *pass) {
    return pass->model->head.columns;
}

static void linear(const ls_pass *pass, ls_linear op) {
    pass->device->kernels->linear(pass->device, &op);
}

static void sum_over_ranks(const ls_pass *pass, float *values, size_t count) {
    if (!pass->collectives)
        return;
    ls_charge(pass, LS_MATRICES);
    pass->collectives->all_reduce(pass->collectives, values, count, LS_SUM_FLOAT);
    ls_charge(pass, LS_COLLECTIVES);
}

/* output = epilogue(weights * norm(residual)) */
static ls_linear from_residual(const ls_pass *pass, int rows, ls_norm norm, ls_projection weights,
                               ls_epilogue epilogue, void *output) {
    return (ls_linear){.weights = weights.matrix,
                       .bias = weights.bias,
                       .tokens = rows,
                       .norm = norm,
                       .residual = pass->residual,
                       .residual_stride = hidden_of(pass),
                       .epilogue = epilogue,
                       .activation = pass->model->config->activation,
                       .output = output};
}

/* What a half of a layer adds to the residual, as a sum of terms from all ranks. Unless it is
 * normed or scaled first, the leading rank's term includes the residual, so that the all-reduce
 * yields the new one with no further pass over it. */
typedef struct {
    int rows;
    ls_norm norm;
    float *sum;
    bool started; /* `sum` holds something to add to */
} sublayer;

static sublayer open_branch(const ls_pass *pass, int rows, ls_norm norm) {
    bool direct = !norm.gain && pass->model->config->sublayer_scale == 1;
    return (sublayer){rows, norm, direct ? pass->residual : pass->sublayer,
                      direct && pass->model->rank == 0};
}

static void add_term(const ls_pass *pass, sublayer *to, ls_projection weights,
                     const ls_bf16 *input) {
    linear(pass, (ls_linear){.weights = weights.matrix,
                             .bias = pass->model->rank == 0 ? weights.bias : NULL,
                             .tokens = to->rows,
                             .input = input,
                             .epilogue = to->started ? LS_ADD : LS_STORE,
                             .output = to->sum});
    to->started = true;
}

/* The addition is left to whatever reads the residual next. */
static void join_branch(ls_pass *pass, const sublayer *from, float sum_scale) {
    if (from->sum != pass->residual)
        pass->pending =
            (ls_add_sublayer){pass->residual,  from->sum,  from->rows,
                              hidden_of(pass), from->norm, pass->model->config->sublayer_scale,
                              sum_scale};
}

static void add_pending(ls_pass *pass) {
    if (pass->pending.sublayer)
        pass->device->kernels->add_sublayer(pass->device, &pass->pending);
    pass->pending.sublayer = NULL;
}

/* A linear layer on the whole residual, in one launch with the pending branch if the device can.
 * The rounding then depends on the rank's shard, so not where all ranks must pick the same experts.
 */
static void project(ls_pass *pass, ls_linear op) {
    const ls_kernels *kernels = pass->device->kernels;
    if (pass->pending.sublayer && kernels->sublayer_linear &&
        op.tokens <= LS_SUBLAYER_LINEAR_ROWS && pass->model->config->experts.count == 0 &&
        kernels->sublayer_linear(pass->device,
                                 &(ls_sublayer_linear){pass->pending, pass->next_residual, op})) {
        pass->residual = pass->next_residual;
        pass->next_residual = pass->pending.residual;
        pass->pending.sublayer = NULL;
        return;
    }
    add_pending(pass);
    linear(pass, op);
}

static void close_branch(ls_pass *pass, const sublayer *from, float sum_scale) {
    sum_over_ranks(pass, from->sum, (size_t)from->rows * hidden_of(pass));
    join_branch(pass, from, sum_scale);
}

static void look_up(const ls_pass *pass, const ls_batch *batch, ls_matrix table, ls_range range,
                    float scale, bool by_position, float *output) {
    pass->device->kernels->embed(pass->device, batch,
                                 &(ls_embed){table, range.first, range.count, scale, by_position,
                                             pass->last_sampled, output});
}

/* Each layer's own input: the mean, in effect, of a second embedding and a projection of the first.
 */
static void embed_for_layers(const ls_pass *pass, const ls_batch *batch) {
    const ls_model *model = pass->model;
    int rows = batch->row_count, layers = model->config->layers,
        columns = model->input_projection.rows;
    look_up(pass, batch, model->input_embedding, model->vocabulary,
            sqrtf((float)model->config->input_width), false, pass->layer_inputs);
    sum_over_ranks(pass, pass->layer_inputs, (size_t)rows * columns);
    linear(pass,
           from_residual(pass, rows, (ls_norm){0}, (ls_projection){model->input_projection, NULL},
                         LS_STORE, pass->mixed_inputs));
    pass->device->kernels->add_sublayer(
        pass->device, &(ls_add_sublayer){pass->layer_inputs, pass->mixed_inputs, rows * layers,
                                         columns / layers, model->input_norm, 1, (float)M_SQRT1_2});
}

void ls_forward_embedding(const ls_pass *pass, const ls_batch *batch) {
    const ls_model *model = pass->model;
    const ls_config *config = model->config;
    for (int kind = 0; kind < (config->one_rope ? 1 : LS_CLASSES) && config->ropes[kind].pairs > 0;
         kind++)
        pass->device->kernels->rotate(
            pass->device, batch,
            &(ls_rotate){model->frequencies[kind], config->ropes[kind].pairs,
                         config->ropes[kind].amplitude, pass->rotations[kind]});
    look_up(pass, batch, model->embedding, model->vocabulary, config->embedding_scale, false,
            pass->residual);
    if (config->learned_positions > 0)
        look_up(pass, batch, model->position_embedding, model->positions, 1, true, pass->residual);
    sum_over_ranks(pass, pass->residual, (size_t)batch->row_count * hidden_of(pass));
    if (config->input_width > 0)
        embed_for_layers(pass, batch);
}

static void add_attention(ls_pass *pass, ls_batch batch, const ls_layer *layer) {
    batch.page_table += layer->place.table * pass->table_entries;
    project(pass, from_residual(pass, batch.row_count, layer->attention_norm, layer->qkv, LS_STORE,
                                pass->qkv));
    ls_charge(pass, LS_MATRICES);
    (pass->model->config->mla.latent ? ls_attend_latent : ls_attend_heads)(pass, &batch, layer);
    ls_charge(pass, LS_ATTENTION);
    sublayer result = open_branch(pass, batch.row_count, layer->post_attention_norm);
    add_term(pass, &result, layer->output, pass->attended[layer->config->kind]);
    close_branch(pass, &result, 1);
}

/* Every rank routes alike and has a slice of every expert, so no token travels. */
static void add_experts(ls_pass *pass, sublayer *to, const ls_layer *layer) {
    const ls_kernels *kernels = pass->device->kernels;
    ls_expert_config experts = pass->model->config->experts;
    project(pass, from_residual(pass, to->rows, layer->mlp_norm,
                                (ls_projection){layer->router.matrix, NULL}, LS_STORE,
                                pass->router_logits));
    kernels->route(pass->device, &(ls_route){.logits = pass->router_logits,
                                             .stride = layer->router.matrix.rows,
                                             .tokens = to->rows,
                                             .experts = experts.count,
                                             .top_k = experts.top_k,
                                             .sigmoid = experts.sigmoid,
                                             .normalised = experts.normalised,
                                             .bias = layer->router.bias,
                                             .groups = experts.groups,
                                             .kept_groups = experts.kept_groups,
                                             .scale = experts.scale,
                                             .output = pass->routed});
    kernels->experts(pass->device, &(ls_experts){.gate_up = layer->expert_gate_up,
                                                 .down = layer->expert_down,
                                                 .experts = experts.count,
                                                 .tokens = to->rows,
                                                 .top_k = experts.top_k,
                                                 .routed = pass->routed,
                                                 .norm = layer->mlp_norm,
                                                 .residual = pass->residual,
                                                 .adds = to->started,
                                                 .output = to->sum});
    to->started = true;
}

/* The branch's first term may overwrite the residual, so all that reads it comes before. */
static void add_mlp(ls_pass *pass, int rows, const ls_layer *layer) {
    const ls_config *config = pass->model->config;
    if (layer->config->intermediate > 0)
        project(pass, from_residual(pass, rows, layer->mlp_norm, layer->gate_up,
                                    config->names->gate ? LS_GATE : LS_ACTIVATE, pass->gated));
    sublayer result = open_branch(pass, rows, layer->post_mlp_norm);
    if (layer->config->has_experts)
        add_experts(pass, &result, layer);
    if (layer->config->intermediate > 0)
        add_term(pass, &result, layer->down, pass->gated);
    close_branch(pass, &result, config->input_width > 0 ? 1 : layer->output_scale);
}

/* These matrices are small, so every rank does all of it and there is nothing to sum. */
static void add_layer_input(ls_pass *pass, int rows, const ls_layer *layer) {
    ls_linear gate =
        from_residual(pass, rows, (ls_norm){0}, (ls_projection){layer->input_gate, NULL},
                      LS_ACTIVATE, pass->gated);
    gate.factors = pass->layer_inputs + (layer - pass->model->layers) * layer->input_gate.rows;
    gate.factor_stride = pass->model->input_projection.rows;
    project(pass, gate);
    sublayer result = open_branch(pass, rows, layer->post_input_norm);
    add_term(pass, &result, (ls_projection){layer->input_projection, NULL}, pass->gated);
    join_branch(pass, &result, layer->output_scale);
}

void ls_forward_attention(const ls_pass *pass, ls_batch batch, const ls_layer *layer) {
    ls_pass own = *pass;
    add_attention(&own, batch, layer);
    add_pending(&own);
}

void ls_forward_mlp(const ls_pass *pass, int rows, const ls_layer *layer) {
    ls_pass own = *pass;
    add_mlp(&own, rows, layer);
    add_pending(&own);
}

void ls_forward(const ls_pass *pass, const ls_batch *batch, const int32_t *sample_rows,
                int samples) {
    const ls_model *model = pass->model;
    ls_pass own = *pass;
    ls_forward_embedding(pass, batch);
    for (const ls_layer *layer = model->layers; layer < model->layers + model->config->layers;
         layer++) {
        add_attention(&own, *batch, layer);
        add_mlp(&own, batch->row_count, layer);
        if (model->config->input_width > 0)
            add_layer_input(&own, batch->row_count, layer);
    }
    add_pending(&own);
    if (samples == 0)
        return;
    ls_linear head = from_residual(&own, samples, model->final_norm,
                                   (ls_projection){model->head, NULL}, LS_STORE, pass->logits);
    head.residual_rows = sample_rows;
    head.cap = model->config->logit_cap;
    linear(pass, head);
}

/* Every layer stores the start of one projection, the widest. */
void ls_dummy_prefill(const ls_pass *pass, const ls_batch *batch) {
    const ls_layer *layers = pass->model->layers, *end = layers + pass->model->config->layers;
    const ls_layer *widest = layers;
    for (const ls_layer *layer = layers; layer < end; layer++)
        widest = layer->qkv.matrix.rows > widest->qkv.matrix.rows ? layer : widest;
    ls_forward_embedding(pass, batch);
    linear(pass, from_residual(pass, batch->row_count, widest->attention_norm, widest->qkv,
                               LS_STORE, pass->qkv));
    for (const ls_layer *layer = layers; layer < end; layer++) {
        ls_batch own = *batch;
        own.page_table += layer->place.table * pass->table_entries;
        if (layer->config->kv_layer == layer - layers)
            pass->device->kernels->rope_store(
                pass->device, &own,
                &(ls_rope_store){.qkv = pass->qkv,
                                 .qkv_stride = widest->qkv.matrix.rows,
                                 .kv = ls_layer_kv(pass, layer)});
    }
}

double ls_multiply_alone(const ls_pass *pass, int rows) {
    const ls_layer *layer = pass->model->layers;
    bool down = layer->down.matrix.columns > layer->output.matrix.columns;
    ls_matrix weights = down ? layer->down.matrix : layer->output.matrix;
    linear(pass, (ls_linear){.weights = weights,
                             .tokens = rows,
                             .input = down ? pass->gated : pass->attended[layer->config->kind],
                             .output = pass->residual});
    return 2.0 * rows * weights.rows * weights.columns;
}
