#include "engine/convert/convert.h"

#include <fnmatch.h>
#include <fts.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/checkpoint/weights.h"
#include "engine/convert/aligned.h"
#include "engine/hub/hub.h"
#include "engine/plan/plan.h"

typedef struct {
    ls_conversion asked;
    ls_location location;
    ls_config config;
    ls_checkpoint *checkpoint;
    ls_model model; /* without memory */
    ls_folder *folder;
    ls_output *output;
    ls_calibration calibration;
    ls_aligner *aligner; /* NULL for mean pooling */
} converter;

static bool merges(const converter *self) {
    return self->asked.kv_heads < self->config.kv_heads;
}

static bool check_count(const ls_config *config, int kv_heads, ls_error *error) {
    if (config->kv_heads % kv_heads != 0) {
        char divisors[256] = "1";
        for (int count = 2; count <= config->kv_heads; count++)
            if (config->kv_heads % count == 0)
                snprintf(divisors + strlen(divisors), sizeof divisors - strlen(divisors), ", %d",
                         count);
        return ls_fail(error, "--kv-heads %d does not divide the model's %d KV heads; these do: %s",
                       kv_heads, config->kv_heads, divisors);
    }
    return !config->learned_positions || kv_heads == 1 || kv_heads == config->kv_heads ||
           ls_fail(error,
                   "transformers has no form of %s with %d KV heads; --kv-heads 1 makes it "
                   "GPTBigCode's MQA",
                   config->family, kv_heads);
}

static bool choose_method(converter *self, ls_error *error) {
    ls_conversion *asked = &self->asked;
    const char *obstacle = ls_alignment_obstacle(&self->config);
    bool calibrates = asked->text || asked->calibration_tokens;
    if (asked->method == LS_BEST_METHOD)
        asked->method = obstacle && !calibrates ? LS_MEAN : LS_ALIGNED;
    if (asked->method == LS_MEAN)
        return !calibrates || ls_fail(error, "--method mean takes no calibration");
    return !obstacle || !merges(self) ||
           ls_fail(error, "%s cannot be aligned or calibrated: %s; --method mean converts it",
                   self->config.family, obstacle);
}

/* All that the config alone can refuse comes before the weights are downloaded. */
static bool read_config(converter *self, ls_error *error) {
    const ls_conversion *asked = &self->asked;
    const ls_config *config = &self->config;
    if (!ls_hub_locate(asked->model, LS_HUB_CONFIG, false, asked->downloads, &self->location,
                       error) ||
        !ls_config_load(self->location.folder, (ls_reshaping){0}, &self->config, error))
        return false;
    if (config->mla.latent)
        return ls_fail(error, "%s has MLA, which caches one latent and no KV heads to merge",
                       config->family);
    if (config->fp8.present)
        return ls_fail(error, "the model is quantised to FP8; convert its bf16, fp16 or fp32 "
                              "checkpoint, and quantise the result");
    return check_count(config, asked->kv_heads, error) && choose_method(self, error);
}

static bool open_checkpoint(converter *self, ls_error *error) {
    if (!ls_hub_locate(self->asked.model, LS_HUB_TOKENIZER | LS_HUB_WEIGHTS, false,
                       self->asked.downloads, &self->location, error) ||
        !(self->checkpoint = ls_checkpoint_open(self->location.folder, error)))
        return false;
    ls_model_init(&self->model, &self->config, self->checkpoint, &(ls_settings){0}, 1, 0);
    ls_model_lay_out(&self->model, &(ls_arena){0});
    return ls_weights_check(&self->model, &(ls_number_type){0}, error);
}

static bool open_aligner(converter *self, ls_error *error) {
    if (!merges(self) || self->asked.method != LS_ALIGNED)
        return true;
    return ls_choose_calibration(&self->asked, self->location.folder, &self->config,
                                 &self->calibration, error) &&
           (self->aligner = ls_aligner_create(&self->model.specs, &self->calibration,
                                              self->asked.threads, error));
}

static bool open_output(converter *self, ls_error *error) {
    self->output = ls_output_create(self->checkpoint);
    for (int layer = 0; merges(self) && layer < self->config.layers; layer++)
        ls_plan_projections(&self->model.specs, layer, self->asked.kv_heads, self->output);
    return ls_output_open(self->output, self->folder, error);
}

/* Replaces each run of `group_size` heads by its mean. The sum is in double precision, so that the
 * mean of equal heads is exactly that head. */
static ls_dense mean_of_heads(ls_pile *pile, ls_dense heads, int width, int group_size) {
    ls_dense means = ls_zeros(pile, heads.rows / group_size, heads.columns);
    for (int row = 0; row < means.rows; row++) {
        int first_row = row / width * group_size * width + row % width;
        for (int column = 0; column < means.columns; column++) {
            double sum = 0;
            for (int head = 0; head < group_size; head++)
                sum += LS_AT(heads, first_row + head * width, column);
            LS_AT(means, row, column) = (float)(sum / group_size);
        }
    }
    return means;
}

/* The `mean` method: mean-pools the K and V projections of consecutive heads. */
static void mean_pool(const converter *self, ls_pile *pile, ls_projections *layer) {
    int group_size = self->config.kv_heads / self->asked.kv_heads;
    layer->of[LS_KEY] = mean_of_heads(pile, layer->of[LS_KEY], layer->head_width, group_size);
    layer->of[LS_VALUE] = mean_of_heads(pile, layer->of[LS_VALUE], layer->head_width, group_size);
}

static bool convert_layer(converter *self, int index, ls_error *error) {
    const ls_config *config = &self->config;
    ls_pile pile = {0};
    ls_projections layer;
    bool ok = ls_read_projections(&self->model.specs, index, &pile, &layer, error);
    if (ok && self->aligner)
        ok = ls_align_layer(self->aligner, index, self->asked.kv_heads, &pile, &layer, error);
    else if (ok)
        mean_pool(self, &pile, &layer);
    /* GPTBigCode has no setting that scales a layer's scores by its depth. */
    if (ok && config->transposed)
        ls_scale(layer.of[LS_QUERY],
                 config->layer[index].score_scale / config->layer[0].score_scale);
    ok = ok && ls_write_projections(&self->model.specs, index, &layer, self->output, error);
    ls_pile_cut(&pile, 0);
    return ok;
}

static bool convert_layers(converter *self, ls_error *error) {
    ls_progress progress = self->asked.progress;
    for (int layer = 0; merges(self) && layer < self->config.layers; layer++) {
        if (!convert_layer(self, layer, error))
            return false;
        if (progress.report)
            progress.report(progress.context, "layers", layer + 1, self->config.layers);
    }
    return true;
}

/* The tokenizer in all its forms, and what else stays true. The model's card does not. */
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
    size_t start = 0;
    for (FTSENT *item; ok && (item = fts_read(tree));) {
        if (item->fts_level == 1)
            start = item->fts_pathlen - item->fts_namelen;
        if (item->fts_level > 1)
            fts_set(tree, item, FTS_SKIP);
        for (int i = 0; ok && item->fts_info == FTS_F && i < LS_COUNT(patterns); i++)
            if (fnmatch(patterns[i], item->fts_path + start, FNM_PATHNAME) == 0)
                ok = ls_folder_add_copy(self->folder, item->fts_path + start, from, error);
    }
    if (tree)
        fts_close(tree);
    return ok;
}

static void change_config(const converter *self, const ls_converted *result, json_t *config) {
    json_t *text = json_object_get(config, "text_config");
    if (self->config.learned_positions) {
        json_object_update_new(config, json_pack("{s:s, s:[s], s:b}", "model_type", "gpt_bigcode",
                                                 "architectures", "GPTBigCodeForCausalLM",
                                                 "multi_query", true));
        json_object_del(config, "scale_attn_by_inverse_layer_idx");
        json_object_del(config, "num_key_value_heads");
    } else {
        text = json_is_object(text) ? text : config;
        json_object_set_new(text, "num_key_value_heads", json_integer(self->asked.kv_heads));
        /* Where a config repeats the count for its layers of full attention. */
        json_integer_set(json_object_get(text, "num_global_key_value_heads"), self->asked.kv_heads);
    }
    json_object_set_new(
        config, "lockstep_conversion",
        json_pack("{s:i, s:s}", "from_kv_heads", result->old_kv_heads, "method", result->method));
}

static bool write_config(const converter *self, const ls_converted *result, ls_error *error) {
    json_t *config = ls_load_object(self->location.folder, "config.json", error);
    if (!config)
        return false;
    /* It names Python files, which are not copied: transformers has all these families itself. */
    json_object_del(config, "auto_map");
    if (merges(self))
        change_config(self, result, config);
    bool ok = ls_folder_add_json(self->folder, "config.json", config, error);
    json_decref(config);
    return ok;
}

static bool run(converter *self, ls_converted *result, ls_error *error) {
    const ls_config *config = &self->config;
    if (!read_config(self, error) || !(self->folder = ls_folder_begin(self->asked.path, error)) ||
        !open_checkpoint(self, error) || !open_aligner(self, error))
        return false;
    const char *method = self->aligner ? "aligned" : "mean";
    *result = (ls_converted){.method = merges(self) ? method : NULL,
                             .calibration_tokens = self->calibration.count,
                             .calibration_source = self->calibration.source,
                             .family = merges(self) && config->transposed ? "GPTBigCode" : NULL,
                             .old_kv_heads = config->kv_heads,
                             .old_token_bytes = ls_sequence_bytes(config, LS_CACHE_BF16, 0, 1),
                             .token_bytes =
                                 ls_sequence_bytes(config, LS_CACHE_BF16, self->asked.kv_heads, 1)};
    return open_output(self, error) && copy_small_files(self, error) &&
           convert_layers(self, error) &&
           ls_output_finish(self->output, self->asked.progress, error) &&
           write_config(self, result, error) && ls_folder_publish(self->folder, error);
}

bool ls_convert(const ls_conversion *conversion, ls_converted *result, ls_error *error) {
    converter *self = ls_alloc(1, sizeof *self);
    self->asked = *conversion;
    bool ok = run(self, result, error);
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
