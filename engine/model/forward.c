/* The forward pass of every supported model, on every back end:
 *
 *     x = embedding(tokens)
 *     for each layer:
 *         x = x + W_o attention(W_qkv norm(x))
 *         x = x + W_down (activation(W_gate norm(x)) * W_up norm(x))
 *     logits = W_head norm(x)
 *
 * x is the residual stream, with one row for each token of the batch. Attention is softmax
 * attention (attention.h) or, in most layers of a hybrid model, Gated DeltaNet (delta_net.h).
 * Everything but attention treats each row alone, and so runs on one micro-batch of the rows at a
 * time; most steps have only one. Tensor parallelism is as in Megatron-LM: a rank holds some of the
 * heads and a slice of the MLP, and the ranks communicate only to add a sublayer's output to x
 * (residual.h).
 *
 * The norm is fused into the linear layer that follows it. Its epilogue either stores the product
 * (LS_STORE), activates it (LS_ACTIVATE), or computes activation(gate) * up (LS_GATE). A sublayer
 * is told which product reads x `next`, and a product its `next_weights`, so that the device can
 * prepare for them. */
#include "engine/model/forward.h"

#include "engine/model/attention.h"
#include "engine/model/delta_net.h"
#include "engine/model/draft_head.h"
#include "engine/model/embedding.h"

/* The first products of a layer's attention, of its MLP, and of whatever follows the layer. */
static ls_reader attention_reader(const ls_layer *layer) {
    return (ls_reader){layer->attention_norm, layer->qkv.matrix, .needs_every_row = true};
}

static ls_reader mlp_reader(const ls_layer *layer) {
    bool has_dense_mlp = layer->config->intermediate > 0;
    return (ls_reader){layer->mlp_norm,
                       has_dense_mlp ? layer->gate_up.matrix : layer->router.matrix,
                       .needs_every_row = true};
}

static ls_reader reader_after(const ls_model *model, const ls_layer *layer) {
    bool is_last = layer + 1 == model->layers + model->config->layers;
    return is_last ? (ls_reader){.norm = model->final_norm, .weights = model->head}
                   : attention_reader(layer + 1);
}

/* qkv = W_qkv norm(x). The first layer of an EAGLE-3 head has another input, and a quantised Gated
 * DeltaNet layer a second, small matrix. */
static void project_qkv(ls_micro_batch *x, const ls_layer *layer) {
    float *output = x->pass->qkv + (size_t)x->rows.first * layer->qkv.matrix.rows;
    ls_linear qkv = ls_linear_of_residual(x, layer->attention_norm, layer->qkv, LS_STORE, output);
    qkv.next_weights = layer->output.matrix;
    if (layer->reads_joined_input)
        ls_run_on_joined_inputs(x->pass, qkv);
    else
        ls_run_on_every_row(x, qkv);
    ls_project_ba(x, layer);
}

/* attended = attention(W_qkv norm(x)). Attention reads `pass->qkv` and writes `pass->attended`. */
static void attend(const ls_pass *pass, ls_micro_batches *micro_batches, const ls_batch *batch,
                   const ls_layer *layer) {
    LS_FOR_EACH_MICRO_BATCH (x, micro_batches)
        project_qkv(x, layer);
    if (layer->config->kind == LS_LINEAR_ATTENTION)
        ls_linear_attention(pass, batch, layer);
    else
        ls_self_attention(pass, batch, layer);
}

/* x = x + W_o attended. Gemma and OLMo also norm W_o's output before it is added. */
static void add_attention_output(ls_micro_batch *x, const ls_layer *layer, ls_reader next) {
    const ls_bf16 *attended =
        x->pass->attended[layer->config->kind] + (size_t)x->rows.first * layer->attended_columns;
    ls_add_output(x,
                  (ls_sublayer_output){.projection = &layer->output,
                                       .input = attended,
                                       .attention = layer,
                                       .norm = layer->attention_output_norm,
                                       .sum_scale = 1,
                                       .next = next,
                                       .is_followed = x->pass->model->config->parallel_residual});
}

/* x = x + W_o attention(W_qkv norm(x)) */
static void add_attention(const ls_pass *pass, ls_micro_batches *micro_batches,
                          const ls_batch *batch, const ls_layer *layer, ls_reader next) {
    attend(pass, micro_batches, batch, layer);
    LS_FOR_EACH_MICRO_BATCH (x, micro_batches)
        add_attention_output(x, layer, next);
}

/* Chooses each token's top-k experts, and their weights. Every rank computes the same routing and
 * holds a slice of every expert, so tokens are never sent between ranks. If the shared expert has a
 * gate, this also multiplies its activations by sigmoid(w_gate norm(x)). Returns the experts'
 * operation. */
static ls_experts route_tokens(ls_micro_batch *x, const ls_layer *layer) {
    const ls_pass *pass = x->pass;
    ls_expert_config experts = pass->model->config->experts;
    int shared_columns = experts.gates_shared_expert ? layer->gate_up.matrix.rows / 2 : 0;
    ls_run_on_every_row(x, ls_linear_of_residual(x, layer->router_norm, layer->router, LS_STORE,
                                                 pass->router_logits));
    ls_experts routed_experts = ls_experts_of_residual(x, layer);
    ls_route op = {.logits = pass->router_logits,
                   .stride = layer->router.matrix.rows,
                   .tokens = x->rows.count,
                   .experts = experts.count,
                   .top_k = experts.top_k,
                   .sigmoid = experts.sigmoid,
                   .normalised = experts.normalised,
                   .bias = layer->selection_bias,
                   .groups = experts.groups,
                   .kept_groups = experts.kept_groups,
                   .scale = experts.scale,
                   .expert_scales = layer->expert_scales,
                   .output = pass->routed,
                   .shared_activations = pass->mlp_activations,
                   .shared_columns = shared_columns};
    pass->device->kernels->route(pass->device, &op);
    return routed_experts;
}

/* activations = activation(W_gate norm(x)) * W_up norm(x), or activation(W_up norm(x)) */
static void activate_mlp(ls_micro_batch *x, const ls_layer *layer) {
    ls_epilogue epilogue = x->pass->model->config->gated_mlp ? LS_GATE : LS_ACTIVATE;
    ls_linear gate_up = ls_linear_of_residual(x, layer->mlp_norm, layer->gate_up, epilogue,
                                              x->pass->mlp_activations);
    gate_up.next_weights = layer->down.matrix;
    ls_run_on_every_row(x, gate_up);
}

/* x = x + routed experts + W_down (activation(W_gate norm(x)) * W_up norm(x))
 *
 * The routed experts give the sum, over a token's top-k, of the router's weight times
 * expert(norm(x)). A layer has routed experts, a dense MLP, or both; the dense MLP is then its
 * shared experts. Gemma 4 instead norms each of the two terms before it adds them. */
static void add_mlp(ls_micro_batch *x, const ls_layer *layer, ls_reader next) {
    const ls_config *config = x->pass->model->config;
    bool is_last_sublayer = config->per_layer_embedding_width == 0;
    ls_sublayer_output output = {.experts_norm = layer->experts_output_norm,
                                 .projection_norm = layer->dense_output_norm,
                                 .norm = layer->mlp_output_norm,
                                 .sum_scale = is_last_sublayer ? layer->output_scale : 1,
                                 .next = next};
    if (layer->config->intermediate > 0) {
        activate_mlp(x, layer);
        output.projection = &layer->down;
        output.input = x->pass->mlp_activations;
    }
    ls_experts experts;
    if (layer->config->has_experts) {
        experts = route_tokens(x, layer);
        output.experts = &experts;
    }
    ls_add_output(x, output);
}

/* Gemma 4's third sublayer: x = x + norm(W_projection (activation(W_gate x) * e)), where e is this
 * layer's per-layer embedding. The matrices are small and replicated, so nothing is summed. */
static void add_per_layer_embedding(ls_micro_batch *x, const ls_layer *layer, ls_reader next) {
    const ls_pass *pass = x->pass;
    ptrdiff_t index = layer - pass->model->layers;
    ls_linear gate = ls_linear_of_residual(x, LS_NO_NORM, ls_without_bias(layer->per_layer_gate),
                                           LS_ACTIVATE, pass->mlp_activations);
    /* `factors` multiplies the activations element by element; it is e. */
    gate.factors = ls_own_per_layer_embeddings(x) + index * layer->per_layer_gate.rows;
    gate.factor_stride = pass->model->per_layer_projection.rows;
    ls_run_on_own_rows(x, gate);
    ls_projection projection = ls_without_bias(layer->per_layer_projection);
    ls_add_replicated_output(x, (ls_sublayer_output){.projection = &projection,
                                                     .input = pass->mlp_activations,
                                                     .norm = layer->post_per_layer_norm,
                                                     .sum_scale = layer->output_scale,
                                                     .next = next});
}

/* GPT-NeoX's parallel residual: x = x + attention(norm(x)) + MLP(norm(x)) */
static void run_parallel_layer(const ls_pass *pass, ls_micro_batches *micro_batches,
                               const ls_batch *batch, const ls_layer *layer, ls_reader next) {
    attend(pass, micro_batches, batch, layer);
    LS_FOR_EACH_MICRO_BATCH (x, micro_batches) {
        activate_mlp(x, layer);
        add_attention_output(x, layer, LS_NO_READER);
        ls_add_output(x, (ls_sublayer_output){.projection = &layer->down,
                                              .input = pass->mlp_activations,
                                              .sum_scale = 1,
                                              .next = next});
    }
}

static void run_layer(const ls_pass *pass, ls_micro_batches *micro_batches, const ls_batch *batch,
                      const ls_layer *layer) {
    bool has_third_sublayer = pass->model->config->per_layer_embedding_width > 0;
    ls_reader next = reader_after(pass->model, layer);
    if (pass->model->config->parallel_residual) {
        run_parallel_layer(pass, micro_batches, batch, layer, next);
        return;
    }
    add_attention(pass, micro_batches, batch, layer, mlp_reader(layer));
    LS_FOR_EACH_MICRO_BATCH (x, micro_batches)
        add_mlp(x, layer,
                has_third_sublayer ? (ls_reader){.weights = layer->per_layer_gate} : next);
    if (has_third_sublayer)
        LS_FOR_EACH_MICRO_BATCH (x, micro_batches)
            add_per_layer_embedding(x, layer, next);
}

/* logits = W_head norm(x), for this rank's share of the vocabulary and the `samples` rows that
 * `sample_rows` lists (NULL: the first rows). */
static void compute_logits(const ls_pass *pass, ls_micro_batches *micro_batches,
                           const int32_t *sample_rows, int samples) {
    const ls_model *model = pass->model;
    ls_linear lm_head = ls_linear_of_residual(&micro_batches->items[0], model->final_norm,
                                              ls_without_bias(model->head), LS_STORE, pass->logits);
    lm_head.cap = model->config->logit_cap; /* Gemma's tanh soft cap; 0 for none */
    ls_run_on_samples(micro_batches, lm_head, sample_rows, samples);
}

void ls_run_layers(ls_micro_batches *micro_batches, const ls_batch *batch,
                   const int32_t *sample_rows, int samples) {
    const ls_pass *pass = micro_batches->items[0].pass;
    int layers = pass->model->config->layers;
    for (int index = 0; index < layers; index++) {
        ls_export_to_draft_head(micro_batches, index);
        run_layer(pass, micro_batches, batch, &pass->model->layers[index]);
    }
    ls_finish_communication(micro_batches);
    ls_export_to_draft_head(micro_batches, layers);
    if (samples > 0)
        compute_logits(pass, micro_batches, sample_rows, samples);
}

void ls_run_layers_into_cache(ls_micro_batches *micro_batches, const ls_batch *batch) {
    const ls_pass *pass = micro_batches->items[0].pass;
    const ls_layer *layers = pass->model->layers;
    int last = pass->model->config->layers - 1;
    while (layers[last].config->kv_layer != last) /* it reads an earlier layer's cache */
        last--;
    for (int index = 0; index < last; index++)
        run_layer(pass, micro_batches, batch, &layers[index]);
    LS_FOR_EACH_MICRO_BATCH (x, micro_batches)
        project_qkv(x, &layers[last]);
    ls_store_keys(pass, batch, &layers[last]);
}

void ls_forward(const ls_pass *pass, const ls_batch *batch, const int32_t *sample_rows,
                int samples) {
    ls_micro_batches micro_batches = ls_split_batch(pass, batch);
    ls_embed_tokens(&micro_batches, batch, attention_reader(pass->model->layers));
    ls_run_layers(&micro_batches, batch, sample_rows, samples);
}

void ls_forward_into_cache(const ls_pass *pass, const ls_batch *batch) {
    ls_micro_batches micro_batches = ls_split_batch(pass, batch);
    ls_embed_tokens(&micro_batches, batch, attention_reader(pass->model->layers));
    ls_run_layers_into_cache(&micro_batches, batch);
}

void ls_forward_embedding(const ls_pass *pass, const ls_batch *batch) {
    ls_micro_batches whole = ls_unsplit_batch(pass, batch->row_count);
    ls_embed_tokens(&whole, batch, attention_reader(pass->model->layers));
}

void ls_forward_attention(const ls_pass *pass, ls_batch batch, const ls_layer *layer) {
    ls_micro_batches whole = ls_unsplit_batch(pass, batch.row_count);
    add_attention(pass, &whole, &batch, layer, LS_NO_READER);
}

void ls_forward_mlp(const ls_pass *pass, int rows, const ls_layer *layer) {
    ls_micro_batches whole = ls_unsplit_batch(pass, rows);
    add_mlp(&whole.items[0], layer, LS_NO_READER);
}
