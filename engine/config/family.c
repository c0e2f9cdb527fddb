/* The table of supported model families. docs/models.md explains how to add one. */
#include "engine/config/family.h"

#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"

#define DECODER                                                                                    \
    .embedding = "embed_tokens", .final_norm = "norm", .layers = "layers",                         \
    .output = "self_attn.o_proj", .down = "mlp.down_proj"
#define PLAIN                                                                                      \
    DECODER, .query = "self_attn.q_proj", .key = "self_attn.k_proj", .value = "self_attn.v_proj",  \
             .gate = "mlp.gate_proj", .up = "mlp.up_proj"
#define INPUT_NORM .attention_norm = "input_layernorm"
#define OUTPUT_NORMS                                                                               \
    .attention_output_norm = "post_attention_layernorm",                                           \
    .mlp_output_norm = "post_feedforward_layernorm"
#define LLAMA PLAIN, INPUT_NORM, .mlp_norm = "post_attention_layernorm"
#define ROUTED_EXPERTS                                                                             \
    .router = "mlp.gate", .expert_gate = "mlp.experts.*.gate_proj",                                \
    .expert_up = "mlp.experts.*.up_proj", .expert_down = "mlp.experts.*.down_proj"

static const ls_names llama = {LLAMA};
static const ls_names olmo = {PLAIN, OUTPUT_NORMS};
static const ls_names gemma = {PLAIN, INPUT_NORM, OUTPUT_NORMS,
                               .mlp_norm = "pre_feedforward_layernorm"};
static const ls_side_experts_names gemma4_experts = {
    .router_gain = "router.scale",
    .expert_scales = "router.per_expert_scale",
    .experts_norm = "pre_feedforward_layernorm_2",
    .dense_output_norm = "post_feedforward_layernorm_1",
    .experts_output_norm = "post_feedforward_layernorm_2"};
static const ls_names gemma4 = {PLAIN,
                                INPUT_NORM,
                                OUTPUT_NORMS,
                                .mlp_norm = "pre_feedforward_layernorm",
                                .router = "router.proj",
                                .expert_gate = "experts.*.gate_proj",
                                .expert_up = "experts.*.up_proj",
                                .expert_down = "experts.*.down_proj",
                                .side_experts = &gemma4_experts};
static const ls_names phi = {DECODER,
                             INPUT_NORM,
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
static const ls_names mixtral = {LLAMA,
                                 .router = "block_sparse_moe.gate",
                                 .selection_bias = "block_sparse_moe",
                                 .expert_gate = "block_sparse_moe.experts.*.w1",
                                 .expert_up = "block_sparse_moe.experts.*.w3",
                                 .expert_down = "block_sparse_moe.experts.*.w2"};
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
static const ls_names neox = {INPUT_NORM,
                              .embedding = "embed_in",
                              .final_norm = "final_layer_norm",
                              .layers = "layers",
                              .query = "attention.query_key_value",
                              .key = "attention.query_key_value",
                              .value = "attention.query_key_value",
                              .output = "attention.dense",
                              .mlp_norm = "post_attention_layernorm",
                              .up = "mlp.dense_h_to_4h",
                              .down = "mlp.dense_4h_to_h"};

#define GEMMA (LS_READS_ATTENTION_BIAS | LS_WINDOW_PATTERN | LS_GEMMA_SCALES)
#define GEMMA_DEFAULTS                                                                             \
    "'num_attention_heads': 8, 'num_key_value_heads': 4, 'head_dim': 256, "                        \
    "'hidden_activation': 'gelu_pytorch_tanh', 'tie_word_embeddings': true, "                      \
    "'query_pre_attn_scalar': 256, "
#define GEMMA4 (GEMMA | LS_QK_NORM | LS_SEPARATE_WINDOW_ROPE | LS_GEMMA4_STYLE)
#define GEMMA4_DEFAULTS                                                                            \
    GEMMA_DEFAULTS                                                                                 \
    "'vocab_size': 262144, 'global_head_dim': 512, 'rope_parameters': {'full_attention': "         \
    "{'rope_type': 'proportional', 'partial_rotary_factor': 0.25, 'rope_theta': 1e6}}, "
#define GEMMA4_FIXED                                                                               \
    "'sliding_window_pattern': 6, 'query_pre_attn_scalar': 1, 'attn_logit_softcapping': null, "    \
    "'norm_topk_prob': true"
#define OLMO (LS_READS_ATTENTION_BIAS | LS_QK_NORM_ACROSS_HEADS)
#define OLMO_DEFAULTS "'max_position_embeddings': 2048, 'rms_norm_eps': 1e-5"
#define GLM_DEFAULTS                                                                               \
    "'rms_norm_eps': 1e-5, 'n_shared_experts': 1, 'n_group': 1, 'topk_group': 1, "                 \
    "'norm_topk_prob': true, 'num_nextn_predict_layers': 1, "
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
    {"ministral", "Ministral", "MinistralForCausalLM", LS_WINDOW_EVERYWHERE, &llama,
     "'max_position_embeddings': 131072, 'num_key_value_heads': 8, 'sliding_window': 4096", ""},
    {"ministral3", "Ministral 3", "Ministral3ForCausalLM",
     LS_WINDOW_EVERYWHERE | LS_READS_LLAMA_4_SCALING, &llama,
     "'max_position_embeddings': 262144, 'num_key_value_heads': 8, 'head_dim': 128, "
     "'rms_norm_eps': 1e-5, 'rope_parameters': {'rope_type': 'yarn', 'rope_theta': 1e6, "
     "'factor': 16, 'original_max_position_embeddings': 16384, 'mscale': 1, 'mscale_all_dim': 1, "
     "'llama_4_scaling_beta': 0.1}",
     "'layer_types': null"},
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
    {"smollm3", "SmolLM3", "SmolLM3ForCausalLM",
     LS_READS_ATTENTION_BIAS | LS_READS_MLP_BIAS | LS_READS_NO_ROPE_LAYERS |
         LS_READS_USE_SLIDING_WINDOW,
     &llama, "'num_key_value_heads': 4, 'rope_theta': 2e6, 'tie_word_embeddings': true", ""},
    {"granite", "Granite", "GraniteForCausalLM",
     LS_READS_ATTENTION_BIAS | LS_READS_MLP_BIAS | LS_GRANITE_SCALES, &llama,
     "'max_position_embeddings': 2048", ""},
    {"olmo2", "OLMo 2", "Olmo2ForCausalLM", OLMO, &olmo, OLMO_DEFAULTS, ""},
    {"olmo3", "OLMo 3", "Olmo3ForCausalLM", OLMO | LS_WINDOW_PATTERN | LS_SEPARATE_WINDOW_ROPE,
     &olmo, OLMO_DEFAULTS ", 'sliding_window': 4096, 'rope_theta': 5e5",
     "'sliding_window_pattern': 4, 'rope_local_base_freq': 5e5"},
    {"glm4_moe", "GLM-4.5", "Glm4MoeForCausalLM",
     LS_READS_ATTENTION_BIAS | LS_UNBIASED_OUTPUT | LS_READS_USE_QK_NORM | LS_PARTIAL_ROPE,
     &experts,
     GLM_DEFAULTS "'max_position_embeddings': 131072, 'num_key_value_heads': 8, "
                  "'partial_rotary_factor': 0.5, 'first_k_dense_replace': 1, 'num_experts': 128, "
                  "'num_experts_per_tok': 8, 'moe_intermediate_size': 1408",
     V3_FIXED},
    {"glm4_moe_lite", "GLM-4.7-Flash", "Glm4MoeLiteForCausalLM", DEEPSEEK, &experts,
     GLM_DEFAULTS
     "'max_position_embeddings': 202752, 'q_lora_rank': 768, 'kv_lora_rank': 512, "
     "'qk_nope_head_dim': 192, 'qk_rope_head_dim': 64, 'v_head_dim': 256, 'num_experts': 64, "
     "'num_experts_per_tok': 4, 'moe_intermediate_size': 1536, 'routed_scaling_factor': 1.8",
     V3_FIXED ", 'first_k_dense_replace': 1"},
    {"minimax_m2", "MiniMax-M2", "MiniMaxM2ForCausalLM", LS_QK_NORM_ACROSS_HEADS | LS_PARTIAL_ROPE,
     &mixtral,
     "'max_position_embeddings': 196608, 'num_key_value_heads': 8, 'head_dim': 128, "
     "'rope_theta': 5e6, 'num_experts': 256, 'num_experts_per_tok': 8",
     V3_FIXED ", 'n_group': 1, 'topk_group': 1, 'norm_topk_prob': true"},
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
    {"gemma4_text", "Gemma 4", "Gemma4ForCausalLM", GEMMA4, &gemma4,
     GEMMA4_DEFAULTS "'max_position_embeddings': 131072, 'sliding_window': 512, "
                     "'hidden_size_per_layer_input': 256, 'vocab_size_per_layer_input': 262144",
     GEMMA4_FIXED},
    {"gemma4_unified_text", "Gemma 4", "Gemma4UnifiedForCausalLM", GEMMA4, &gemma,
     GEMMA4_DEFAULTS "'max_position_embeddings': 262144, 'sliding_window': 1024",
     GEMMA4_FIXED ", 'hidden_size_per_layer_input': 0"},
    {"gpt2", "GPT-2", "GPT2LMHeadModel", LS_GPT2_STYLE | LS_TRANSPOSED, &gpt, GPT_DEFAULTS,
     "'num_key_value_heads': null, 'head_dim': null"},
    {"gpt_neox", "GPT-NeoX", "GPTNeoXForCausalLM",
     LS_NEOX_STYLE | LS_READS_ATTENTION_BIAS | LS_PARTIAL_ROPE, &neox,
     "'max_position_embeddings': 2048, 'rms_norm_eps': 1e-5, 'hidden_act': 'gelu', "
     "'attention_bias': true, 'partial_rotary_factor': 0.25",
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
                                                  {"gemma4_unified", "gemma4_unified_text"},
                                                  {"kimi_k25", "kimi_k2"},
                                                  {"mistral3", "mistral"},
                                                  {"qwen3_5", "qwen3_5_text"},
                                                  {"qwen3_5_moe", "qwen3_5_moe_text"}};

/* Well-known families that need an operation which Lockstep lacks: the model_type, and that need.
 */
#define INDEXER "sparse attention with an indexer"
#define MAMBA "Mamba layers"
#define OTHER_LINEAR "a linear attention other than Qwen's Gated DeltaNet"
static const char *const unsupported_types[][2] = {
    {"deepseek_v32", INDEXER},
    {"glm_moe_dsa", INDEXER},
    {"mamba", MAMBA},
    {"mamba2", MAMBA},
    {"falcon_mamba", MAMBA},
    {"falcon_h1", MAMBA},
    {"jamba", MAMBA},
    {"bamba", MAMBA},
    {"zamba2", MAMBA},
    {"nemotron_h", MAMBA},
    {"granitemoehybrid", MAMBA},
    {"kimi_linear", OTHER_LINEAR},
    {"minimax", OTHER_LINEAR},
    {"olmo_hybrid", OTHER_LINEAR},
};

/* Settings with several spellings: the alternative, and the usual name that it is copied to. */
static const char *const synonyms[][2] = {
    {"n_embd", "hidden_size"},
    {"n_head", "num_attention_heads"},
    {"n_layer", "num_hidden_layers"},
    {"n_inner", "intermediate_size"},
    {"n_positions", "max_position_embeddings"},
    {"layer_norm_epsilon", "rms_norm_eps"},
    {"layer_norm_eps", "rms_norm_eps"},
    {"rotary_pct", "partial_rotary_factor"},
    {"rotary_emb_base", "rope_theta"},
    {"top_k_experts", "num_experts_per_tok"},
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

const ls_delta_net_names *ls_delta_net_names_of(const ls_names *names) {
    return names->delta_net ? names->delta_net : &separate_delta_net;
}

const ls_family *ls_find_family(ls_fields *fields) {
    const char *model_type = enter_text_config(fields);
    char supported[768] = "";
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
    for (int i = 0; i < LS_COUNT(unsupported_types); i++)
        if (strcmp(model_type, unsupported_types[i][0]) == 0)
            ls_fields_fail(fields, "the model_type \"%s\" is not supported, because it needs %s",
                           model_type, unsupported_types[i][1]);
    ls_fields_fail(fields, "the model_type \"%s\" is not supported; the supported types are %s",
                   model_type, supported);
    return NULL;
}
