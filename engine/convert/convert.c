/* The steps of converting a model to fewer KV heads. There are two methods: `mean` averages the K
 * and V projections of the heads in a group, and `aligned` fits the merged heads by least squares
 * to the original model's activations on calibration text. */
#include "engine/convert/convert.h"

#include <fnmatch.h>
#include <fts.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/checkpoint/weights.h"
#include "engine/convert/aligned.h"
#include "engine/plan/sequence_bytes.h"
#include "lockstep/hub.h"

typedef struct {
    ls_conversion request;
    ls_location location;
    ls_config config;
    ls_checkpoint *checkpoint;
    ls_model model; /* shapes and weight specs only: no weights are loaded */
    ls_folder *folder;
    ls_output *output;
    ls_calibration calibration;
    ls_aligner *aligner; /* NULL for mean pooling */
} converter;

static bool has_heads_to_merge(const converter *self) {
    return self->request.kv_heads < self->config.kv_heads;
}

static bool check_kv_heads(const ls_config *config, int kv_heads, ls_error *error) {
    if (config->kv_heads % kv_heads != 0) {
        char divisors[256] = "1";
        for (int count = 2; count <= config->kv_heads; count++)
            if (config->kv_heads % count == 0)
                snprintf(divisors + strlen(divisors), sizeof divisors - strlen(divisors), ", %d",
                         count);
        return ls_fail(error, "--kv-heads %d does not divide the model's %d KV heads; these do: %s",
                       kv_heads, config->kv_heads, divisors);
    }
    /* Learned position embeddings mark GPT-2 and GPTBigCode, which exist only as MHA or MQA. */
    if (config->learned_positions && kv_heads != 1 && kv_heads != config->kv_heads)
        return ls_fail(error,
                       "transformers cannot load a %s model with %d KV heads; use --kv-heads 1, "
                       "which gives a GPTBigCode model with MQA",
                       config->family, kv_heads);
    return true;
}

/* Replaces LS_BEST_METHOD, which means that the user named none, by `aligned` or `mean`, and checks
 * that the method suits the model and the other options. */
static bool choose_method(converter *self, ls_error *error) {
    ls_conversion *request = &self->request;
    const char *why_not_alignable = ls_why_not_alignable(&self->config);
    bool wants_calibration = request->text || request->calibration_tokens;
    if (request->method == LS_BEST_METHOD)
        request->method = why_not_alignable && !wants_calibration ? LS_MEAN : LS_ALIGNED;
    if (request->method == LS_MEAN && wants_calibration)
        return ls_fail(error, "--method mean takes no calibration; leave out --calibration and "
                              "--calibration-tokens, or use --method aligned");
    if (request->method == LS_ALIGNED && why_not_alignable && has_heads_to_merge(self))
        return ls_fail(error, "%s cannot be aligned or calibrated, because %s; use --method mean",
                       self->config.family, why_not_alignable);
    return true;
}

/* Returns why a model with this config could not have fewer KV heads, or NULL. */
static const char *why_not_convertible(const ls_config *config) {
    if (config->delta_net.layers > 0)
        return "it has layers with linear attention";
    if (config->gated_attention)
        return "it has gated attention";
    if (config->qk_norm_across_heads)
        return "it norms its keys across all heads";
    if (config->layer_norm && !config->learned_positions)
        return "transformers can load it only with MHA";
    if (config->mtp_layers > 0 && config->names->mtp)
        return "its multi-token prediction layer would keep the old KV heads";
    for (int layer = 0; layer < config->layers; layer++)
        if (config->layer[layer].has_keys_as_values)
            return "some of its layers use their keys as values";
    return config->window_kv_heads != config->kv_heads ? "its layers differ in their KV heads"
                                                       : NULL;
}

/* Loads the config, and makes every check that needs no weights, before those are downloaded. */
static bool read_config(converter *self, ls_error *error) {
    const ls_conversion *request = &self->request;
    const ls_config *config = &self->config;
    if (!ls_hub_locate(request->model, LS_HUB_CONFIG, /*refresh=*/false, request->downloads,
                       &self->location, error) ||
        !ls_config_load(self->location.folder, (ls_reshaping){0}, &self->config, error))
        return false;
    if (config->mla.latent)
        return ls_fail(
            error,
            "%s uses MLA, which caches one latent vector a token, so it has no KV heads to merge",
            config->family);
    const char *obstacle = why_not_convertible(config);
    if (obstacle)
        return ls_fail(error, "%s cannot be converted, because %s", config->family, obstacle);
    if (config->quantisation.method)
        return ls_fail(error,
                       "the model is quantised (%s); convert its bf16, fp16 or fp32 "
                       "checkpoint, and quantise the result",
                       config->quantisation.method);
    return check_kv_heads(config, request->kv_heads, error) && choose_method(self, error);
}

/* Downloads the weights if need be, and checks that they match the config. */
static bool open_checkpoint(converter *self, ls_error *error) {
    if (!ls_hub_locate(self->request.model, LS_HUB_TOKENIZER | LS_HUB_WEIGHTS, /*refresh=*/false,
                       self->request.downloads, &self->location, error))
        return false;
    self->checkpoint = ls_checkpoint_open(self->location.folder, error);
    if (!self->checkpoint)
        return false;
    /* Laying the model out for one rank (rank 0 of 1), in an arena without memory, lists its
     * tensors. */
    ls_model_init(&self->model, &self->config, self->checkpoint, &(ls_settings){0}, 1, 0);
    ls_model_lay_out(&self->model, &(ls_arena){0});
    return ls_weights_check(&self->model, &(ls_number_type){0}, error);
}

/* Prepares the `aligned` method, if that is the one to be used. */
static bool open_aligner(converter *self, ls_error *error) {
    if (!has_heads_to_merge(self) || self->request.method != LS_ALIGNED)
        return true;
    if (!ls_choose_calibration(&self->request, self->location.folder, &self->config,
                               &self->calibration, error))
        return false;
    self->aligner =
        ls_aligner_create(&self->model.specs, &self->calibration, self->request.threads, error);
    return self->aligner != NULL;
}

/* Creates the new checkpoint's files, with the attention tensors in their new shapes. */
static bool open_output(converter *self, ls_error *error) {
    self->output = ls_output_create(self->checkpoint);
    for (int layer = 0; has_heads_to_merge(self) && layer < self->config.layers; layer++)
        ls_plan_projections(&self->model.specs, layer, self->request.kv_heads, self->output);
    return ls_output_open(self->output, self->folder, error);
}

/* Returns the mean of each `group_size` consecutive heads of a projection, in which a head has
 * `width` rows. The sum is in double precision, so that the mean of equal heads is exactly that
 * head. */
static ls_dense mean_of_heads(ls_scratch *scratch, ls_dense weights, int width, int group_size) {
    ls_dense means = ls_zeros(scratch, weights.rows / group_size, weights.columns);
    for (int row = 0; row < means.rows; row++) {
        int first_row = row / width * group_size * width + row % width;
        for (int column = 0; column < means.columns; column++) {
            double sum = 0;
            for (int head = 0; head < group_size; head++)
                sum += LS_AT(weights, first_row + head * width, column);
            LS_AT(means, row, column) = (float)(sum / group_size);
        }
    }
    return means;
}

/* The `mean` method: mean-pools the K and V projections of consecutive heads. */
static void mean_pool(const converter *self, ls_scratch *scratch, ls_projections *projections) {
    int group_size = self->config.kv_heads / self->request.kv_heads;
    projections->matrices[LS_KEY] =
        mean_of_heads(scratch, projections->matrices[LS_KEY], projections->head_width, group_size);
    projections->matrices[LS_VALUE] = mean_of_heads(scratch, projections->matrices[LS_VALUE],
                                                    projections->head_width, group_size);
}

/* Reads one layer's attention projections, merges their KV heads, and writes them to the output. */
static bool convert_layer(converter *self, int index, ls_error *error) {
    const ls_config *config = &self->config;
    ls_scratch scratch = {0};
    ls_projections projections;
    bool ok = ls_read_projections(&self->model.specs, index, &scratch, &projections, error);
    if (ok && self->aligner)
        ok = ls_align_layer(self->aligner, index, self->request.kv_heads, &scratch, &projections,
                            error);
    else if (ok)
        mean_pool(self, &scratch, &projections);
    /* GPT-2, known by its transposed matrices, becomes GPTBigCode. That lacks
     * scale_attn_by_inverse_layer_idx, so the factor is folded into the Q projection. */
    if (ok && config->transposed)
        ls_scale(projections.matrices[LS_QUERY],
                 config->layer[index].score_scale / config->layer[0].score_scale);
    ok = ok && ls_write_projections(&self->model.specs, index, &projections, self->output, error);
    ls_scratch_free(&scratch);
    return ok;
}

static bool convert_layers(converter *self, ls_error *error) {
    ls_progress progress = self->request.progress;
    for (int layer = 0; has_heads_to_merge(self) && layer < self->config.layers; layer++) {
        if (!convert_layer(self, layer, error))
            return false;
        if (progress.report)
            progress.report(progress.context, "layers", layer + 1, self->config.layers);
    }
    return true;
}

/* Copies the tokenizer, chat templates, generation settings and licence. The model card is left
 * out, since it describes the original model. */
static bool copy_small_files(const converter *self, ls_error *error) {
    static const char *const patterns[] = {"tokenizer*",
                                           "special_tokens_map.*",
                                           "added_tokens.*",
                                           "vocab.*",
                                           "merges.*",
                                           "chat_template.*",
                                           "additional_chat_templates/*.jinja",
                                           "generation_config.*",
                                           "processor_config.*",
                                           "preprocessor_config.*",
                                           "LICENSE*",
                                           "NOTICE*",
                                           "USE_POLICY*"};
    const char *from = self->location.folder;
    FTS *tree = fts_open((char *[]){(char *)from, NULL}, FTS_LOGICAL, NULL);
    bool ok = tree || ls_fail(error, "cannot list %s: %m", from);
    size_t prefix_length = 0; /* of the source folder's part of each path */
    for (FTSENT *item; ok && (item = fts_read(tree));) {
        if (item->fts_level == 1)
            prefix_length = item->fts_pathlen - item->fts_namelen;
        if (item->fts_level > 1) /* goes no deeper than the subfolders' own files */
            fts_set(tree, item, FTS_SKIP);
        for (int i = 0; ok && item->fts_info == FTS_F && i < LS_COUNT(patterns); i++)
            if (fnmatch(patterns[i], item->fts_path + prefix_length, FNM_PATHNAME) == 0)
                ok = ls_folder_add_copy(self->folder, item->fts_path + prefix_length, from, error);
    }
    if (tree)
        fts_close(tree);
    return ok;
}

/* Edits the contents of config.json to describe the converted model. */
static void update_config(const converter *self, const ls_conversion_result *result,
                          json_t *config) {
    if (self->config.learned_positions) { /* GPT-2 or GPTBigCode; the result has MQA */
        json_object_update_new(config, json_pack("{s:s, s:[s], s:b}", "model_type", "gpt_bigcode",
                                                 "architectures", "GPTBigCodeForCausalLM",
                                                 "multi_query", true));
        json_object_del(config, "scale_attn_by_inverse_layer_idx");
        json_object_del(config, "num_key_value_heads");
    } else {
        /* A multimodal model nests the language model's settings. */
        json_t *nested = json_object_get(config, "text_config");
        json_t *settings = json_is_object(nested) ? nested : config;
        json_object_set_new(settings, "num_key_value_heads", json_integer(self->request.kv_heads));
        /* Some configs have a separate count for the full-attention layers. */
        json_integer_set(json_object_get(settings, "num_global_key_value_heads"),
                         self->request.kv_heads);
    }
    json_object_set_new(
        config, "lockstep_conversion",
        json_pack("{s:i, s:s}", "from_kv_heads", result->old_kv_heads, "method", result->method));
}

static bool write_config(const converter *self, const ls_conversion_result *result,
                         ls_error *error) {
    json_t *config = ls_load_object(self->location.folder, "config.json", error);
    if (!config)
        return false;
    /* auto_map names Python files, which are not copied. transformers has all these families built
     * in. */
    json_object_del(config, "auto_map");
    if (has_heads_to_merge(self))
        update_config(self, result, config);
    bool ok = ls_folder_add_json(self->folder, "config.json", config, error);
    json_decref(config);
    return ok;
}

/* Runs all the steps, and fills in `result`. The new folder gets its final name only when it is
 * complete. The caller frees what `self` holds, also after a failure. */
static bool convert_model(converter *self, ls_conversion_result *result, ls_error *error) {
    const ls_config *config = &self->config;
    if (!read_config(self, error))
        return false;
    self->folder = ls_folder_begin(self->request.path, error);
    if (!self->folder || !open_checkpoint(self, error) || !open_aligner(self, error))
        return false;
    /* Only GPT-2 is `transposed`. The sizes are of the KV cache of 1 token. */
    const char *method = self->aligner ? "aligned" : "mean";
    *result = (ls_conversion_result){
        .method = has_heads_to_merge(self) ? method : NULL,
        .calibration_tokens = self->calibration.count,
        .calibration_source = self->calibration.source,
        .family = has_heads_to_merge(self) && config->transposed ? "GPTBigCode" : NULL,
        .old_kv_heads = config->kv_heads,
        .old_token_bytes = ls_sequence_bytes(config, LS_CACHE_BF16, LS_OWN_ATTENTION, 1),
        .token_bytes = ls_sequence_bytes(config, LS_CACHE_BF16, self->request.kv_heads, 1)};
    return open_output(self, error) && copy_small_files(self, error) &&
           convert_layers(self, error) &&
           ls_output_finish(self->output, self->request.progress, error) &&
           write_config(self, result, error) && ls_folder_publish(self->folder, error);
}

bool ls_convert(const ls_conversion *conversion, ls_conversion_result *result, ls_error *error) {
    converter *self = ls_alloc(1, sizeof *self);
    self->request = *conversion;
    bool ok = convert_model(self, result, error);
    ls_aligner_destroy(self->aligner);
    free(self->calibration.tokens);
    ls_output_destroy(self->output);
    ls_folder_close(self->folder);
    ls_model_free(&self->model);
    ls_checkpoint_close(self->checkpoint);
    ls_config_free(&self->config);
    free(self);
    return ok;
}
