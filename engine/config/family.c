/* The table of supported model families. docs/models.md explains how to add one. */
#include "engine/config/family.h"

#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"

#define DECODER                                                                                    \
    .embedding = "embed_tokens", .final_norm = "norm", .layers = "layers",                         \
    .attention_norm = "input_layernorm", .output = "self_attn.o_proj", .down = "mlp.down_proj"
#define PLAIN                                                                                      \
    DECODER, .query = "self_attn.q_proj", .key = "self_attn.k_proj", .value = "self_attn.v_proj",  \
             .gate = "mlp.gate_proj", .up = "mlp.up_proj"
#define LLAMA PLAIN, .mlp_norm = "post_attention_layernorm"
#define ROUTED_EXPERTS                                                                             \
    .router = "mlp.gate", .expert_gate = "mlp.experts.*.gate_proj",                                \
    .expert_up = "mlp.experts.*.up_proj", .expert_down = "mlp.experts.*.down_proj"

static const ls_names llama = {LLAMA};
static const ls_names gemma = {PLAIN, .attention_output_norm = "post_attention_layernorm",
                               .mlp_norm = "pre_feedforward_layernorm",
                               .mlp_output_norm = "post_feedforward_layernorm"};
static const ls_names phi = {DECODER,
                             .query = "self_attn.qkv_proj",
                             .key = "self_attn.qkv_proj",
                             .value = "self_attn.qkv_proj",
                             .mlp_norm = "post_attention_layernorm",
                             .gate = "mlp.gate_up_proj",
                             .up = "mlp.gate_up_proj"};
static const ls_draft_head_names deepseek_mtp = {.embedding_norm = "enorm",
                                                 .hidden_norm = "hnorm",
                                                 .projection = "eh_proj",
                                                 .final_norm = "shared_head.norm"};
static const ls_names experts = {LLAMA,
                                 ROUTED_EXPERTS,
                                 .shared_gate = "mlp.shared_experts.gate_proj",
                                 .shared_up = "mlp.shared_experts.up_proj",
                                 .shared_down = "mlp.shared_experts.down_proj",
                                 .mtp = &deepseek_mtp};
static const ls_names mixtral = {
    LLAMA, .router = "block_sparse_moe.gate", .expert_gate = "block_sparse_moe.experts.*.w1",
    .expert_up = "block_sparse_moe.experts.*.w3", .expert_down = "block_sparse_moe.experts.*.w2"};
static const ls_names gpt_oss = {LLAMA,
                                 .sinks = "self_attn.sinks",
                                 .router = "mlp.router",
                                 .expert_gate = "mlp.experts.gate_up_proj[*]",
                                 .expert_up = "mlp.experts.gate_up_proj[*]",
                                 .expert_down = "mlp.experts.down_proj[*]"};
static const ls_delta_net_names interleaved_delta_net = {.qkv = "linear_attn.in_proj_qkvz",
                                                         .z = "linear_attn.in_proj_qkvz",
                                                         .b = "linear_attn.in_proj_ba",
                                                         .a = "linear_attn.in_proj_ba",
                                                         .output = "linear_attn.out_proj"};
static const ls_delta_net_names separate_delta_net = {.qkv = "linear_attn.in_proj_qkv",
                                                      .z = "linear_attn.in_proj_z",
                                                      .b = "linear_attn.in_proj_b",
                                                      .a = "linear_attn.in_proj_a",
                                                      .output = "linear_attn.out_proj"};
static const ls_draft_head_names qwen_mtp = {.embedding_norm = "pre_fc_norm_embedding",
                                             .hidden_norm = "pre_fc_norm_hidden",
                                             .projection = "fc",
                                             .final_norm = "norm",
                                             .prefix = "mtp."};
#define GATED_SHARED_EXPERT                                                                        \
    .shared_gate = "mlp.shared_expert.gate_proj", .shared_up = "mlp.shared_expert.up_proj",        \
    .shared_down = "mlp.shared_expert.down_proj", .shared_output_gate = "mlp.shared_expert_gate"
static const ls_names qwen3_next = {LLAMA, ROUTED_EXPERTS, GATED_SHARED_EXPERT,
                                    .delta_net = &interleaved_delta_net, .mtp = &qwen_mtp};
static const ls_names qwen3_5 = {LLAMA, .delta_net = &separate_delta_net, .mtp = &qwen_mtp};
static const ls_names qwen3_5_moe = {LLAMA, ROUTED_EXPERTS, GATED_SHARED_EXPERT,
                                     .delta_net = &separate_delta_net, .mtp = &qwen_mtp};
static const ls_names gpt = {.embedding = "wte",
                             .positions = "wpe",
                             .final_norm = "ln_f",
                             .layers = "h",
                             .attention_norm = "ln_1",
                             .query = "attn.c_attn",
                             .key = "attn.c_attn",
                             .value = "attn.c_attn",
                             .output = "attn.c_proj",
                             .mlp_norm = "ln_2",
                             .up = "mlp.c_fc",
                             .down = "mlp.c_proj"};

#define GEMMA (LS_READS_ATTENTION_BIAS | LS_WINDOW_PATTERN | LS_GEMMA_SCALES)
#define GEMMA_DEFAULTS                                                                             \
    "'num_attention_heads': 8, 'num_key_value_heads': 4, 'head_dim': 256, "                        \
    "'hidden_activation': 'gelu_pytorch_tanh', 'tie_word_embeddings': true, "                      \
    "'query_pre_attn_scalar': 256, "
#define GPT_DEFAULTS                                                                               \
    "'max_position_embeddings': 1024, 'rms_norm_eps': 1e-5, 'tie_word_embeddings': true, "         \
    "'hidden_act': 'gelu_new'"
#define DEEPSEEK (LS_USES_MLA | LS_READS_ROPE_INTERLEAVE)
#define DEEPSEEK_DEFAULTS                                                                          \
    "'q_lora_rank': 1536, 'kv_lora_rank': 512, 'qk_nope_head_dim': 128, 'qk_rope_head_dim': 64, "  \
    "'v_head_dim': 128, "
#define V3_DEFAULTS                                                                                \
    DEEPSEEK_DEFAULTS                                                                              \
    "'max_position_embeddings': 4096, 'first_k_dense_replace': 3, 'n_shared_experts': 1, "         \
    "'n_group': 8, 'topk_group': 4, 'num_experts_per_tok': 8, 'norm_topk_prob': true, "            \
    "'routed_scaling_factor': 2.5, 'num_nextn_predict_layers': 1, 'num_experts': 256, "            \
    "'moe_intermediate_size': 2048"
#define QWEN_HYBRID                                                                                \
    (LS_HYBRID | LS_READS_ATTN_OUTPUT_GATE | LS_READS_ATTENTION_BIAS | LS_QK_NORM |                \
     LS_GAIN_PLUS_ONE | LS_PARTIAL_ROPE)
#define QWEN_HYBRID_DEFAULTS                                                                       \
    "'num_attention_heads': 16, 'head_dim': 256, 'partial_rotary_factor': 0.25, "                  \
    "'num_nextn_predict_layers': 1, "
#define QWEN_HYBRID_MOE_DEFAULTS                                                                   \
    QWEN_HYBRID_DEFAULTS                                                                           \
    "'num_key_value_heads': 2, 'hidden_size': 2048, 'moe_intermediate_size': 512, "                \
    "'shared_expert_intermediate_size': 512, "
#define V3_FIXED "'scoring_func': 'sigmoid', 'topk_method': 'noaux_tc'"

/* model_type, display name, architecture, traits, tensor names, default settings, fixed settings.
 */
static const ls_family families[] = {
    {"llama", "Llama", "LlamaForCausalLM", LS_READS_ATTENTION_BIAS | LS_READS_MLP_BIAS, &llama,
     "'max_position_embeddings': 2048", ""},
    {"mistral", "Mistral", "MistralForCausalLM", LS_WINDOW_EVERYWHERE, &llama,
     "'max_position_embeddings': 131072, 'num_key_value_heads': 8, 'sliding_window': 4096", ""},
    {"mixtral", "Mixtral", "MixtralForCausalLM", LS_WINDOW_EVERYWHERE, &mixtral,
     "'max_position_embeddings': 131072, 'num_key_value_heads': 8, 'rope_theta': 1e6, "
     "'rms_norm_eps': 1e-5, 'num_experts': 8, 'num_experts_per_tok': 2",
     "'norm_topk_prob': true, 'layer_types': null"},
    {"qwen2", "Qwen2", "Qwen2ForCausalLM",
     LS_QKV_BIAS | LS_WINDOW_FROM_LAYER | LS_READS_USE_SLIDING_WINDOW, &llama,
     "'num_key_value_heads': 32, 'sliding_window': 4096", ""},
    {"qwen3", "Qwen3", "Qwen3ForCausalLM",
     LS_READS_ATTENTION_BIAS | LS_QK_NORM | LS_WINDOW_FROM_LAYER | LS_READS_USE_SLIDING_WINDOW,
     &llama, "'num_key_value_heads': 32, 'sliding_window': 4096, 'head_dim': 128", ""},
    {"qwen3_moe", "Qwen3-MoE", "Qwen3MoeForCausalLM",
     LS_READS_ATTENTION_BIAS | LS_QK_NORM | LS_WINDOW_EVERYWHERE | LS_READS_USE_SLIDING_WINDOW,
     &experts,
     "'num_key_value_heads': 4, 'sliding_window': 4096, 'num_experts': 128, "
     "'num_experts_per_tok': 8, 'moe_intermediate_size': 768",
     "'layer_types': null"},
    {"qwen3_next", "Qwen3-Next", "Qwen3NextForCausalLM", QWEN_HYBRID, &qwen3_next,
     QWEN_HYBRID_MOE_DEFAULTS
     "'num_experts': 512, 'num_experts_per_tok': 10, 'norm_topk_prob': true",
     ""},
    {"qwen3_5_text", "Qwen3.5", "Qwen3_5ForCausalLM", QWEN_HYBRID, &qwen3_5,
     QWEN_HYBRID_DEFAULTS
     "'vocab_size': 248320, 'num_hidden_layers': 32, 'num_key_value_heads': 4, "
     "'hidden_size': 4096, 'intermediate_size': 12288",
     ""},
    {"qwen3_5_moe_text", "Qwen3.5-MoE", "Qwen3_5MoeForCausalLM", QWEN_HYBRID, &qwen3_5_moe,
     QWEN_HYBRID_MOE_DEFAULTS "'vocab_size': 248320, 'num_hidden_layers': 40, 'num_experts': 256, "
                              "'num_experts_per_tok': 8",
     "'norm_topk_prob': true, 'mlp_only_layers': null, 'decoder_sparse_step': 1"},
    {"phi3", "Phi-3", "Phi3ForCausalLM", LS_WINDOW_EVERYWHERE | LS_PARTIAL_ROPE, &phi,
     "'max_position_embeddings': 4096, 'original_max_position_embeddings': 4096, 'rms_norm_eps': "
     "1e-5",
     "'layer_types': null"},
    {"gemma2", "Gemma 2", "Gemma2ForCausalLM", GEMMA | LS_GAIN_PLUS_ONE, &gemma,
     GEMMA_DEFAULTS
     "'vocab_size': 256000, 'max_position_embeddings': 8192, 'sliding_window': 4096, "
     "'attn_logit_softcapping': 50, 'final_logit_softcapping': 30",
     "'sliding_window_pattern': 2"},
    {"gemma3_text", "Gemma 3", "Gemma3ForCausalLM",
     GEMMA | LS_GAIN_PLUS_ONE | LS_QK_NORM | LS_SEPARATE_WINDOW_ROPE, &gemma,
     GEMMA_DEFAULTS
     "'vocab_size': 262208, 'max_position_embeddings': 131072, 'sliding_window': 4096, "
     "'sliding_window_pattern': 6, 'rope_theta': 1e6",
     "'attn_logit_softcapping': null"},
    {"gemma4_text", "Gemma 4", "Gemma4ForCausalLM",
     GEMMA | LS_QK_NORM | LS_SEPARATE_WINDOW_ROPE | LS_GEMMA4_STYLE, &gemma,
     GEMMA_DEFAULTS
     "'vocab_size': 262144, 'max_position_embeddings': 131072, 'sliding_window': 512, "
     "'global_head_dim': 512, 'hidden_size_per_layer_input': 256, "
     "'vocab_size_per_layer_input': 262144, 'rope_parameters': {'full_attention': "
     "{'rope_type': 'proportional', 'partial_rotary_factor': 0.25, 'rope_theta': 1e6}}",
     "'sliding_window_pattern': 6, 'query_pre_attn_scalar': 1, 'attn_logit_softcapping': null"},
    {"gpt2", "GPT-2", "GPT2LMHeadModel", LS_GPT2_STYLE | LS_TRANSPOSED, &gpt, GPT_DEFAULTS,
     "'num_key_value_heads': null, 'head_dim': null"},
    {"gpt_bigcode", "GPTBigCode", "GPTBigCodeForCausalLM", LS_GPT2_STYLE | LS_READS_MULTI_QUERY,
     &gpt, GPT_DEFAULTS,
     "'num_key_value_heads': null, 'head_dim': null, 'scale_attn_by_inverse_layer_idx': false"},
    {"gpt_oss", "gpt-oss", "GptOssForCausalLM",
     LS_READS_ATTENTION_BIAS | LS_WINDOW_PATTERN | LS_BIASED_EXPERTS | LS_CLAMPED_SWIGLU |
         LS_INTERLEAVED_GATE_UP,
     &gpt_oss,
     "'max_position_embeddings': 131072, 'num_key_value_heads': 8, 'head_dim': 64, "
     "'attention_bias': true, 'sliding_window': 128, 'rms_norm_eps': 1e-5, 'num_experts': 128, "
     "'num_experts_per_tok': 4, 'rope_theta': 150000, 'rope_parameters': {'rope_type': 'yarn', "
     "'factor': 32, 'original_max_position_embeddings': 4096, 'truncate': false}",
     "'sliding_window_pattern': 2, 'norm_topk_prob': true, 'hidden_act': 'silu'"},
    {"deepseek_v2", "DeepSeek-V2", "DeepseekV2ForCausalLM", DEEPSEEK | LS_READS_MLP_BIAS, &experts,
     DEEPSEEK_DEFAULTS "'max_position_embeddings': 2048, 'n_shared_experts': 2, "
                       "'num_experts': 64, 'moe_intermediate_size': 1407",
     "'scoring_func': 'softmax', 'norm_topk_prob': false, 'rope_interleave': true"},
    {"deepseek_v3", "DeepSeek-V3", "DeepseekV3ForCausalLM", DEEPSEEK, &experts, V3_DEFAULTS,
     V3_FIXED},
    {"kimi_k2", "Kimi-K2", "DeepseekV3ForCausalLM", DEEPSEEK, &experts, V3_DEFAULTS, V3_FIXED},
    {"minicpm3", "MiniCPM3", "MiniCPM3ForCausalLM",
     LS_USES_MLA | LS_MINICPM_SCALES | LS_READS_MLP_BIAS, &llama,
     "'q_lora_rank': 768, 'kv_lora_rank': 256, 'qk_nope_head_dim': 64, 'qk_rope_head_dim': 32, "
     "'rms_norm_eps': 1e-5, 'tie_word_embeddings': true, 'scale_emb': 12, 'scale_depth': 1.4, "
     "'dim_model_base': 256",
     ""},
};

/* Multimodal models whose text_config is a complete text model: the outer model_type, and the text
 * model's in case text_config has none. */
static const char *const multimodal_types[][2] = {{"gemma3", "gemma3_text"},
                                                  {"gemma4", "gemma4_text"},
                                                  {"mistral3", "mistral"},
                                                  {"qwen3_5", "qwen3_5_text"},
                                                  {"qwen3_5_moe", "qwen3_5_moe_text"}};

/* Settings with several spellings: the alternative, and the usual name that it is copied to. */
static const char *const synonyms[][2] = {
    {"n_embd", "hidden_size"},
    {"n_head", "num_attention_heads"},
    {"n_layer", "num_hidden_layers"},
    {"n_inner", "intermediate_size"},
    {"n_positions", "max_position_embeddings"},
    {"layer_norm_epsilon", "rms_norm_eps"},
    {"activation_function", "hidden_act"},
    {"num_local_experts", "num_experts"},
    {"n_routed_experts", "num_experts"},
    {"num_mtp_layers", "num_nextn_predict_layers"},
    {"mtp_num_hidden_layers", "num_nextn_predict_layers"},
};

/* Parses a family's `defaults` or `fixed`, which are JSON written without the outer braces and with
 * single quotes. Returns a new JSON object. */
static json_t *parse_settings(const char *settings) {
    char *text = ls_format("{%s}", settings);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    json_t *object = json_loads(text, 0, NULL);
    free(text);
    return object;
}

/* Copies a setting unless the destination already has it. */
static void copy_setting(json_t *to, const char *to_key, json_t *from, const char *from_key) {
    json_t *value = json_object_get(from, from_key);
    if (value && !json_object_get(to, to_key))
        json_object_set(to, to_key, value);
}

/* In a multimodal config, moves `fields` to the text_config and passes on the outer settings that
 * apply to it. Returns the text model's model_type. Each row of multimodal_types is {outer
 * model_type, default inner model_type}. */
static const char *enter_text_config(ls_fields *fields) {
    const char *model_type = ls_field_text(fields, "model_type", "");
    json_t *outer = fields->object, *inner = ls_field(fields, "text_config");
    for (int i = 0; i < LS_COUNT(multimodal_types) && json_is_object(inner); i++) {
        if (strcmp(model_type, multimodal_types[i][0]) != 0)
            continue;
        copy_setting(inner, "quantization_config", outer, "quantization_config");
        copy_setting(inner, "is_causal", outer, "is_causal");
        copy_setting(inner, "tie_word_embeddings", outer, "tie_word_embeddings");
        if (ls_field(fields, "eos_token_id"))
            json_object_set(inner, "eos_token_id", ls_field(fields, "eos_token_id"));
        fields->object = inner;
        return ls_field_text(fields, "model_type", multimodal_types[i][1]);
    }
    return model_type;
}

const ls_family *ls_find_family(ls_fields *fields) {
    const char *model_type = enter_text_config(fields);
    char supported[512] = "";
    for (const ls_family *family = families; family < families + LS_COUNT(families); family++) {
        if (strcmp(model_type, family->model_type) == 0) {
            /* Each row of `synonyms` is {alternative name, usual name}. */
            for (int i = 0; i < LS_COUNT(synonyms); i++)
                copy_setting(fields->object, synonyms[i][1], fields->object, synonyms[i][0]);
            json_object_update_missing_new(fields->object, parse_settings(family->defaults));
            json_object_update_new(fields->object, parse_settings(family->fixed));
            return family;
        }
        size_t used = strlen(supported);
        snprintf(supported + used, sizeof supported - used, "%s%s", used ? ", " : "",
                 family->model_type);
    }
    ls_fields_fail(fields, "the model_type \"%s\" is not supported; the supported types are %s",
                   model_type, supported);
    return NULL;
}
