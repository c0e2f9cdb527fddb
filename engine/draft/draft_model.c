#include "engine/draft/draft_model.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/config/draft_head.h"

static const char *const choice_names[] = {
    [LS_DRAFT_OFF] = "off", [LS_DRAFT_NGRAM] = "ngram", [LS_DRAFT_MTP] = "mtp"};

ls_draft_choice ls_draft_choice_of(const ls_settings *settings) {
    if (!settings->draft)
        return LS_DRAFT_NGRAM;
    for (int choice = 0; choice < LS_COUNT(choice_names); choice++)
        if (strcmp(settings->draft, choice_names[choice]) == 0)
            return choice;
    return LS_DRAFT_SEPARATE;
}

const char *ls_drafter_name(const ls_settings *settings, const ls_draft_model *drafter) {
    ls_draft_choice choice = ls_draft_choice_of(settings);
    if (choice != LS_DRAFT_SEPARATE)
        return choice_names[choice];
    return drafter->config.draft_head.kind == LS_EAGLE3_HEAD ? "eagle3" : "model";
}

/* The models of one family often pad the same vocabulary to different round sizes. */
static bool differ_only_in_padding(int vocabulary, int other_vocabulary) {
    enum { ROUND_SIZE = 64, MOST_PADDING = 256 };
    int larger = LS_MAX(vocabulary, other_vocabulary), padding = abs(vocabulary - other_vocabulary);
    return padding == 0 || (padding <= MOST_PADDING && larger % ROUND_SIZE == 0);
}

static bool has_full_attention(const ls_config *config) {
    for (int layer = 0; layer < config->layers; layer++)
        if (config->layer[layer].kind == LS_FULL_ATTENTION)
            return true;
    return false;
}

bool ls_draft_model_read_config(ls_draft_model *drafter, ls_draft_choice choice,
                                const ls_config *target, ls_error *error) {
    ls_config *config = &drafter->config;
    if (choice == LS_DRAFT_MTP)
        return ls_config_of_mtp_head(target, config, error);
    if (!ls_config_load_drafter(drafter->location.folder, target, config, error))
        return ls_fail_in("--draft", error);
    if (!differ_only_in_padding(config->vocabulary, target->vocabulary))
        return ls_fail(error,
                       "the drafter has a vocabulary of %d tokens, but the model's has %d; --draft "
                       "needs one with the same tokenizer",
                       config->vocabulary, target->vocabulary);
    if (config->delta_net.layers > 0)
        return ls_fail(
            error,
            "a %s model cannot be the drafter, because its linear attention cannot be rolled back "
            "over several steps; try --draft mtp or --draft ngram",
            config->family);
    if (config->mla.latent && !has_full_attention(target))
        return ls_fail(error, "a drafter with MLA cannot draft for a model that has a sliding "
                              "window in every layer");
    return true;
}

/* Many copies of a model keep the MTP layers in the config, but leave out their weights. */
static bool has_mtp_weights(const ls_draft_model *drafter) {
    const ls_config *config = &drafter->config;
    const ls_draft_head_names *names = config->draft_head.names;
    char *part = names->prefix
                     ? ls_format("%s%s.", names->prefix, names->hidden_norm)
                     : ls_format("%s.%d.%s.", config->names->layers,
                                 config->draft_head.first_stored_layer, names->hidden_norm);
    bool found = false;
    for (size_t i = 0; !found && i < ls_checkpoint_tensor_count(drafter->checkpoint); i++)
        found = strstr(ls_checkpoint_tensor(drafter->checkpoint, i)->name, part);
    free(part);
    return found;
}

bool ls_draft_model_open(ls_draft_model *drafter, uint64_t *digest, ls_error *error) {
    const char *folder = drafter->location.folder;
    drafter->checkpoint = ls_checkpoint_open(folder, error);
    if (!drafter->checkpoint || !ls_checkpoint_digest(drafter->checkpoint, digest, error))
        return ls_fail_in("--draft", error);
    return drafter->config.draft_head.kind != LS_MTP_HEAD || has_mtp_weights(drafter) ||
           ls_fail(error,
                   "--draft mtp: %s has no weights for the multi-token prediction layers that its "
                   "config lists; try --draft ngram",
                   folder);
}

static json_t *load_tokenizer(const char *folder) {
    char *path = ls_format("%s/tokenizer.json", folder);
    json_t *tokenizer = ls_load_json(path, JSON_ALLOW_NUL, &(ls_error){0});
    free(path);
    return tokenizer;
}

/* Returns the tokenizer's IDs by token, without the added tokens, which fine-tunes often rename. */
static json_t *ordinary_tokens(json_t *tokenizer) {
    json_t *ids = json_object_get(json_object_get(tokenizer, "model"), "vocab");
    json_t *added = json_object_get(tokenizer, "added_tokens");
    for (size_t i = 0; i < json_array_size(added); i++)
        json_object_del(ids,
                        ls_string_span(json_object_get(json_array_get(added, i), "content")).text);
    return ids;
}

/* Returns how many of the tokens in `ids` have another ID in `other_ids`, or none. */
static size_t count_other_ids(json_t *ids, const json_t *other_ids) {
    size_t count = 0;
    const char *token = NULL;
    json_t *id = NULL;
    json_object_foreach (ids, token, id)
        count += !json_equal(id, json_object_get(other_ids, token));
    return count;
}

/* One of the two may have further tokens. */
bool ls_check_same_tokens(const ls_draft_model *drafter, const char *target_folder,
                          ls_error *error) {
    if (drafter->config.draft_head.kind == LS_MTP_HEAD)
        return true;
    json_t *own = load_tokenizer(drafter->location.folder);
    json_t *targets = own ? load_tokenizer(target_folder) : NULL;
    json_t *own_ids = ordinary_tokens(own), *target_ids = ordinary_tokens(targets);
    size_t differing =
        LS_MIN(count_other_ids(own_ids, target_ids), count_other_ids(target_ids, own_ids));
    json_decref(own);
    json_decref(targets);
    return differing == 0 ||
           ls_fail(
               error,
               "the drafter has another vocabulary: %zu tokens of %s/tokenizer.json are not the "
               "model's; --draft needs one with the same tokenizer",
               differing, drafter->location.folder);
}

void ls_draft_model_free(ls_draft_model *drafter) {
    ls_checkpoint_close(drafter->checkpoint);
    if (drafter->config.draft_head.kind != LS_MTP_HEAD)
        ls_config_free(&drafter->config);
}
