/* The model that drafts for the main one, which is called its target: which it is, its files, and
 * whether the two fit together. Nothing here needs a device or another rank. */
#ifndef LOCKSTEP_ENGINE_DRAFT_DRAFT_MODEL_H
#define LOCKSTEP_ENGINE_DRAFT_DRAFT_MODEL_H

#include "engine/checkpoint/checkpoint.h"
#include "engine/config/config.h"
#include "lockstep/hub.h"

/* What the setting `draft` names. A separate drafter has a folder or a hub name of its own. */
typedef enum { LS_DRAFT_OFF, LS_DRAFT_NGRAM, LS_DRAFT_MTP, LS_DRAFT_SEPARATE } ls_draft_choice;

ls_draft_choice ls_draft_choice_of(const ls_settings *settings);

static inline bool ls_wants_draft_model(const ls_settings *settings) {
    return ls_draft_choice_of(settings) >= LS_DRAFT_MTP;
}

typedef struct {
    ls_location location; /* the target's, for an MTP head */
    ls_config config;
    /* NULL until it is opened. An MTP head opens its target's files again, so that its tensors stay
     * out of the target's digest. */
    ls_checkpoint *checkpoint;
} ls_draft_model;

/* Adds to ls_hub_locate's error what --draft takes. Returns false. */
static inline bool ls_fail_to_locate_drafter(ls_error *error) {
    return ls_fail(error, "--draft takes off, ngram, mtp or a model: %s", error->message);
}

/* Reads the config from `drafter->location`, or for LS_DRAFT_MTP derives it from the target's. It
 * refuses a drafter whose config does not fit the target. */
bool ls_draft_model_read_config(ls_draft_model *drafter, ls_draft_choice choice,
                                const ls_config *target, ls_error *error);
/* Opens the checkpoint, and mixes it into *digest. */
bool ls_draft_model_open(ls_draft_model *drafter, uint64_t *digest, ls_error *error);
/* Refuses a drafter whose tokenizer gives an ordinary token another ID than the target's does. It
 * passes if either has no tokenizer.json. */
bool ls_check_same_tokens(const ls_draft_model *drafter, const char *target_folder,
                          ls_error *error);
/* Accepts a zeroed one. */
void ls_draft_model_free(ls_draft_model *drafter);

/* Returns "off", "ngram", "mtp", "model" or "eagle3". `drafter` is NULL for the first two. */
const char *ls_drafter_name(const ls_settings *settings, const ls_draft_model *drafter);

#endif
