/* Fits each layer of the converted model (with merged KV heads) to the original one, on calibration
 * tokens. The tokens form sequences of equal length. `layerwise` runs one layer at
 * a time on the CPU. */
#include "engine/convert/aligned.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/convert/layerwise.h"
#include "engine/convert/merging.h"
#include "parallel/placement/cores.h"

/* The ridge of a regression that has as many tokens as unknowns. More tokens make it smaller. */
#define RIDGE 0.3F
/* Extra weight in the fit for a sequence's first token. It is the attention sink, on which all the
 * other tokens depend. */
#define FIRST_TOKEN_WEIGHT 3

struct ls_aligner {
    const ls_config *config;
    ls_layerwise *layerwise;
    int sequence_tokens;
    ls_scratch scratch;
    ls_dense original_residuals, converted_residuals; /* [token][hidden], of the two models */
};

const char *ls_why_not_alignable(const ls_config *config) {
    for (int layer = 0; layer < config->layers; layer++)
        if (config->layer[layer].skips_rope)
            return "only some of its layers have RoPE";
    if (config->ropes[LS_FULL_ATTENTION].query_period)
        return "it scales its queries by their position";
    if (config->has_sinks)
        return "its attention sinks depend on the heads' order and on the keys' offset";
    return config->value_norm ? "it normalises its values, and its layers may share them" : NULL;
}

/* Fails early if fitting a layer would run out of memory. The estimate is rough: it allows for 8
 * fp32 matrices as wide as the hidden state or all the query heads, and 6 as wide as all the KV
 * heads. Each has a row for each token, and room for a square matrix besides. */
static bool check_memory(const ls_aligner *self, size_t tokens, ls_error *error) {
    const ls_config *config = self->config;
    size_t widest_head =
        LS_MAX(config->head_widths[LS_FULL_ATTENTION], config->head_widths[LS_SLIDING_WINDOW]);
    size_t widest_row = LS_MAX((size_t)config->hidden, config->query_heads * widest_head);
    size_t bytes = (tokens + widest_row) * (8 * widest_row + 6 * widest_head * config->kv_heads) *
                   sizeof(float);
    size_t available_bytes = ls_layerwise_available_bytes(self->layerwise);
    return bytes <= available_bytes ||
           ls_fail(error,
                   "fitting on %zu tokens needs about %s of memory, and %s are available; "
                   "lower --calibration-tokens, or use --method mean",
                   tokens, ls_size(bytes).text, ls_size(available_bytes).text);
}

/* Loads LAPACK, creates the runner, and sets both models' residual streams to the embeddings of the
 * calibration tokens. */
static bool start_residual_streams(ls_aligner *self, const ls_weight_specs *source,
                                   const ls_calibration *calibration, int threads,
                                   ls_error *error) {
    if (!ls_load_lapack(threads, error))
        return false;
    self->layerwise = ls_layerwise_create(source, self->sequence_tokens, threads, error);
    if (!self->layerwise || !check_memory(self, calibration->count, error))
        return false;
    self->original_residuals = ls_zeros(&self->scratch, calibration->count, self->config->hidden);
    if (!ls_layerwise_embed(self->layerwise, calibration->tokens, self->original_residuals, error))
        return false;
    self->converted_residuals = ls_scaled_copy(&self->scratch, 1, self->original_residuals);
    return true;
}

ls_aligner *ls_aligner_create(const ls_weight_specs *source, const ls_calibration *calibration,
                              int threads, ls_error *error) {
    ls_aligner *self = ls_alloc(1, sizeof *self);
    *self = (ls_aligner){.config = source->config, .sequence_tokens = calibration->sequence_tokens};
    if (start_residual_streams(self, source, calibration,
                               threads ? threads : ls_allowed_cpu_count(), error))
        return self;
    ls_aligner_destroy(self);
    return NULL;
}

void ls_aligner_destroy(ls_aligner *self) {
    if (!self)
        return;
    ls_layerwise_destroy(self->layerwise);
    ls_scratch_free(&self->scratch);
    free(self);
}

/* Ridge regression: returns the matrix X for which the product `inputs` X is closest to `targets`.
 * `moments` is inputs^T inputs. The fewer tokens there are for each unknown, the stronger the
 * ridge. */
static ls_dense ridge_regression(ls_scratch *scratch, ls_dense inputs, ls_dense moments,
                                 ls_dense targets) {
    float ridge = fmaxf(RIDGE * (float)inputs.columns / (float)inputs.rows, LS_SLIGHT_RIDGE);
    return ls_solve(scratch, moments, ls_product(scratch, ls_transposed(inputs), targets), ridge);
}

/* Merging earlier layers has changed this layer's inputs. This fits a linear map from the changed
 * inputs back to the original ones, and folds it into the Q, K and V projections. */
static void undo_input_drift(const ls_aligner *self, ls_scratch *scratch,
                             const ls_layer_activations *activations, ls_projections *projections) {
    size_t mark = scratch->count;
    /* drift = the original model's inputs - the converted model's */
    ls_dense drift = ls_layerwise_qkv_inputs(self->layerwise, scratch, self->original_residuals);
    ls_add_scaled(drift, -1, activations->inputs);
    ls_dense map =
        ridge_regression(scratch, activations->inputs, activations->input_moments, drift);
    for (int i = LS_QUERY; i <= LS_VALUE; i++)
        ls_add_scaled(projections->matrices[i], 1,
                      ls_product(scratch, projections->matrices[i], ls_transposed(map)));
    ls_scratch_rewind(scratch, mark);
}

/* Returns 1 / the L2 norm of each row, or 0 for a row of zeros. As weights in a fit, these keep
 * outlier tokens and channels, which are far larger but no more important, from dominating it. */
static float *inverse_row_norms(ls_scratch *scratch, ls_dense rows) {
    float *factors = ls_scratch_alloc(scratch, rows.rows, sizeof *factors);
    for (int i = 0; i < rows.rows; i++) {
        double square = ls_inner_product(ls_rows(rows, i, 1), ls_rows(rows, i, 1));
        factors[i] = square > 0 ? (float)(1 / sqrt(square)) : 0;
    }
    return factors;
}

/* Returns 1 / the L2 norm of each channel of [token][channel], after normalising every token. */
static float *inverse_channel_norms(ls_scratch *scratch, ls_dense activations) {
    ls_dense channels = ls_scaled_copy(scratch, 1, ls_transposed(activations));
    ls_scale_rows(ls_transposed(channels), inverse_row_norms(scratch, activations));
    return inverse_row_norms(scratch, channels);
}

/* Refits the output projection so that the converted layer's result comes closest to `target`, the
 * original's. Other heads can make up for what one has lost, and some of the earlier layers' error
 * can be undone. Each token is weighted by the inverse of its size. Overwrites `target`. */
static void refit_output_projection(ls_aligner *self, ls_scratch *scratch, ls_dense target,
                                    ls_dense output_weights) {
    size_t mark = scratch->count;
    float *token_weights = inverse_row_norms(scratch, target);
    for (int first = 0; first < target.rows; first += self->sequence_tokens)
        token_weights[first] *= FIRST_TOKEN_WEIGHT;
    ls_attention_result current =
        ls_layerwise_run_attention(self->layerwise, scratch, self->converted_residuals);
    ls_add_scaled(target, -1, current.sublayer_result); /* now the error that remains */
    /* Granite scales the projection's output on its way into the residual. */
    ls_scale(target, 1 / self->config->sublayer_scale);
    ls_scale_rows(target, token_weights);
    ls_scale_rows(current.head_outputs, token_weights);
    ls_add_scaled(ls_transposed(output_weights), 1,
                  ridge_regression(scratch, current.head_outputs,
                                   ls_gram(scratch, current.head_outputs), target));
    ls_scratch_rewind(scratch, mark);
}

bool ls_align_layer(ls_aligner *self, int index, int kv_heads, ls_scratch *scratch,
                    ls_projections *projections, ls_error *error) {
    ls_layer_activations activations = {.config = self->config,
                                        .layer = ls_layerwise_load(self->layerwise, index, error),
                                        .sequence_tokens = self->sequence_tokens};
    if (!activations.layer)
        return false;
    activations.inputs =
        ls_layerwise_qkv_inputs(self->layerwise, scratch, self->converted_residuals);
    activations.input_moments = ls_gram(scratch, activations.inputs);
    undo_input_drift(self, scratch, &activations, projections);

    /* The original layer's results are the target of the fit. */
    ls_attention_result original =
        ls_layerwise_run_layer(self->layerwise, scratch, self->original_residuals);
    activations.head_outputs = original.head_outputs;
    activations.channel_importance = inverse_channel_norms(scratch, original.sublayer_result);
    ls_merge_heads(scratch, &activations, kv_heads, projections);

    ls_layerwise_set_projections(self->layerwise, projections);
    refit_output_projection(self, scratch, original.sublayer_result,
                            projections->matrices[LS_OUTPUT]);
    ls_layerwise_set_projections(self->layerwise, projections);
    /* The finished layer turns the converted model's residuals into the next layer's inputs. */
    ls_layerwise_run_layer(self->layerwise, /*scratch=*/NULL, self->converted_residuals);
    return true;
}
