/* EAGLE-3 heads are published in two layouts. That of EAGLE's authors, which SpecForge keeps, is a
 * Llama config with a few more settings. That of the speculators library has the head's settings at
 * the top, and its layers' in transformer_layer_config. */
#include "engine/config/draft_head.h"

#include <limits.h>

#include "base/host.h"

static const ls_draft_head_names eagle3_names = {
    .embedding_norm = "input_layernorm", .hidden_norm = "hidden_norm", .projection = "fc"};

static const char *architecture_of(const ls_fields *fields) {
    return ls_string_span(json_array_get(ls_field(fields, "architectures"), 0)).text;
}

bool ls_is_draft_head(const ls_fields *fields) {
    return ls_field(fields, "speculators_model_type") || ls_field(fields, "draft_vocab_size") ||
           strstr(architecture_of(fields), "Eagle3");
}

/* Reads which of the target's layers have their input fed to the head. The default is a low, a
 * middle and a high one. SpecForge lists the layers before those, whose outputs they are. */
static void read_target_layers(ls_fields *fields, int layers, ls_draft_head_config *head) {
    const char *key = "eagle_aux_hidden_state_layer_ids";
    json_t *list = ls_field(fields, key);
    int offset = 0;
    if (!list) {
        list = json_object_get(ls_field(fields, "eagle_config"), key);
        offset = 1;
    }
    if (ls_is_absent(list)) {
        const int defaults[] = {LS_MIN(2, layers), layers / 2, LS_MAX(layers - 3, 0)};
        memcpy(head->target_layers, defaults, sizeof defaults);
        head->target_layer_count = LS_COUNT(defaults);
        return;
    }
    if (json_array_size(list) < 1 || json_array_size(list) > LS_MAX_TARGET_LAYERS) {
        ls_fields_fail(fields, "%s must list 1 to %d layers", key, LS_MAX_TARGET_LAYERS);
        return;
    }
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *entry = json_array_get(list, i);
        json_int_t layer = json_integer_value(entry);
        if (!json_is_integer(entry) || layer < 0 || layer > layers - offset)
            ls_fields_fail(fields, "%s names a layer that the model, which has %d, lacks", key,
                           layers);
        else
            head->target_layers[head->target_layer_count++] = (int)layer + offset;
    }
}

static void refuse_other_heads(ls_fields *fields) {
    const char *type = ls_field_text(fields, "speculators_model_type", "eagle3");
    if (strcmp(type, "eagle3") != 0)
        ls_fields_fail(fields, "the speculators_model_type \"%s\" is not supported; eagle3 is",
                       type);
    if (json_is_false(json_object_get(ls_field(fields, "eagle_config"), "use_aux_hidden_state")))
        ls_fields_fail(fields, "a head without use_aux_hidden_state is not supported");
}

/* Moves `fields` to the settings of the head's layers, and removes what only a head has. */
static void enter_layer_settings(ls_fields *fields) {
    json_t *layers = ls_field(fields, "transformer_layer_config");
    if (layers && !json_is_object(layers))
        ls_fields_reject(fields, "transformer_layer_config", layers, "an object");
    else if (layers)
        fields->object = layers;
    const char *type = ls_field_text(fields, "model_type", layers ? "qwen3" : "llama");
    if (strcmp(type, "llama") != 0 && strcmp(type, "qwen3") != 0)
        ls_fields_fail(fields,
                       "an EAGLE-3 head with \"%s\" layers is not supported; llama and qwen3 are",
                       type);
    json_object_set_new(fields->object, "model_type", json_string(type));
    json_object_set_new(fields->object, "tie_word_embeddings", json_false());
    json_object_del(fields->object, "architectures");
}

void ls_read_eagle3_head(ls_fields *fields, const ls_config *target, ls_draft_head_config *head) {
    refuse_other_heads(fields);
    bool is_from_speculators = ls_field(fields, "transformer_layer_config");
    *head = (ls_draft_head_config){
        .kind = LS_EAGLE3_HEAD,
        .names = &eagle3_names,
        .target_hidden = target->hidden,
        .vocabulary =
            ls_field_int(fields, "draft_vocab_size", is_from_speculators ? 32000 : 0, 1, INT_MAX),
        .norm_before_residual = ls_field_flag(fields, "norm_before_residual", false),
        .norm_before_fc = ls_field_flag(fields, "norm_before_fc", false),
        .fc_norm = ls_field_flag(fields, "fc_norm", false),
        .norm_output = ls_field_flag(fields, "norm_output", false)};
    read_target_layers(fields, target->layers, head);
    int expected_hidden = ls_field_int(fields, "target_hidden_size", 0, 1, INT_MAX);

    enter_layer_settings(fields);
    int hidden = ls_field_size(fields, "hidden_size", INT_MAX);
    int vocabulary = ls_field_size(fields, "vocab_size", INT_MAX);
    if (expected_hidden == 0)
        expected_hidden = hidden;
    if (expected_hidden != target->hidden)
        ls_fields_fail(fields,
                       "the EAGLE-3 head is for a model with a hidden size of %d, but this model's "
                       "is %d; use a head that was trained for it",
                       expected_hidden, target->hidden);
    if (head->vocabulary > vocabulary)
        ls_fields_fail(fields, "draft_vocab_size (%d) is more than vocab_size (%d)",
                       head->vocabulary, vocabulary);
    if (head->vocabulary == vocabulary)
        head->vocabulary = 0;
    if (head->norm_before_fc && target->hidden % LS_TILE != 0)
        ls_fields_fail(fields, "norm_before_fc needs a hidden size that is a multiple of %d",
                       LS_TILE);
    head->has_own_embedding = is_from_speculators || hidden != target->hidden;
}

/* A checkpoint with several MTP layers meant each for one draft. As in vLLM and SGLang, the first
 * makes them all. */
bool ls_config_of_mtp_head(const ls_config *target, ls_config *config, ls_error *error) {
    if (target->mtp_layers == 0 || !target->names->mtp)
        return ls_fail(
            error,
            "--draft mtp needs a checkpoint with multi-token prediction layers, as "
            "DeepSeek-V3 and Qwen3.5 have, and this %s model has none; try --draft ngram",
            target->family);
    *config = *target;
    config->layers = 1;
    config->mtp_layers = 0;
    config->delta_net = (ls_delta_net_config){0};
    config->layer[0] = target->layer[target->layers];
    config->draft_head = (ls_draft_head_config){.kind = LS_MTP_HEAD,
                                                .names = target->names->mtp,
                                                .first_stored_layer =
                                                    target->names->mtp->prefix ? 0 : target->layers,
                                                .target_hidden = target->hidden,
                                                .target_layers = {target->layers},
                                                .target_layer_count = 1,
                                                .norm_output = true};
    return true;
}
