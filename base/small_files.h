/* The files of a model's config and tokenizer. The hub client downloads them in this order, and the
 * cache is complete once it has each of them, or records that the model lacks it. The fingerprints
 * in users' files of answers hash them in this order too, so do not reorder them. */
#ifndef LOCKSTEP_BASE_SMALL_FILES_H
#define LOCKSTEP_BASE_SMALL_FILES_H

#include "lockstep/hub.h"

#define LS_CONFIG_FILE "config.json"
/* Older quantising tools write their settings to these, and not to config.json. */
#define LS_AWQ_FILE "quant_config.json"
#define LS_GPTQ_FILE "quantize_config.json"
#define LS_MODELOPT_FILE "hf_quant_config.json"
#define LS_TOKENIZER_FILE "tokenizer.json"
#define LS_TIKTOKEN_FILE "tiktoken.model"
#define LS_TEMPLATE_FOLDER "additional_chat_templates/"

typedef struct {
    const char *name;
    unsigned part; /* LS_HUB_CONFIG or LS_HUB_TOKENIZER */
    bool required;
    bool is_template;        /* it is read only for a chat template */
    bool is_fallback;        /* it is read only if config.json has no quantization_config */
    bool replaces_tokenizer; /* it is read only if there is no tokenizer.json */
} ls_small_file;

static const ls_small_file ls_small_files[] = {
    {LS_CONFIG_FILE, .part = LS_HUB_CONFIG, .required = true},
    {"generation_config.json", .part = LS_HUB_CONFIG},
    {LS_AWQ_FILE, .part = LS_HUB_CONFIG, .is_fallback = true},
    {LS_GPTQ_FILE, .part = LS_HUB_CONFIG, .is_fallback = true},
    {LS_MODELOPT_FILE, .part = LS_HUB_CONFIG, .is_fallback = true},
    {"tokenizer_config.json", .part = LS_HUB_TOKENIZER},
    {"special_tokens_map.json", .part = LS_HUB_TOKENIZER},
    {"added_tokens.json", .part = LS_HUB_TOKENIZER},
    {"chat_template.jinja", .part = LS_HUB_TOKENIZER, .is_template = true},
    {"chat_template.json", .part = LS_HUB_TOKENIZER, .is_template = true},
    {"processor_config.json", .part = LS_HUB_TOKENIZER, .is_template = true},
    /* transformers chooses these two templates unasked, so they must not depend on a file list. */
    {LS_TEMPLATE_FOLDER "default.jinja", .part = LS_HUB_TOKENIZER, .is_template = true},
    {LS_TEMPLATE_FOLDER "tool_use.jinja", .part = LS_HUB_TOKENIZER, .is_template = true},
    {LS_TOKENIZER_FILE, .part = LS_HUB_TOKENIZER},
    {LS_TIKTOKEN_FILE, .part = LS_HUB_TOKENIZER, .replaces_tokenizer = true},
};

#endif
