#include "launch/api/fields/supported.h"

#include "base/numbers.h"
#include "launch/api/common/objects.h"

/* The supported fields: of all requests, of completions only, and of chats only. Each name has a
 * space on both sides. */
static const char common_fields[] =
    " max_tokens max_completion_tokens temperature top_k top_p min_p repetition_penalty"
    " frequency_penalty presence_penalty logit_bias seed stop stop_token_ids ignore_eos logprobs"
    " top_logprobs prompt_logprobs n beam_width length_penalty cache_salt detokenize"
    " add_special_tokens return_token_ids return_tokens_as_token_ids stream stream_options"
    " min_tokens bad_words priority skip_special_tokens include_stop_str_in_output"
    " truncate_prompt_tokens response_format structured_outputs guided_json guided_regex"
    " guided_choice id model ";
static const char completion_fields[] = " prompt echo ";
static const char chat_fields[] =
    " messages tools tool_choice parallel_tool_calls chat_template_kwargs reasoning_effort"
    " add_generation_prompt continue_final_message ";

/* Fields of other servers that only label a request, or say how to store, cache or speed it up. No
 * value of theirs changes the answer. */
static const char ignored_fields[] =
    " user metadata store service_tier safety_identifier prediction prompt_cache_key"
    " prompt_cache_retention request_id chat_id session_id keep_alive cache_prompt id_slot"
    " prompt_cache_options guided_decoding_backend ";

/* Unsupported fields that clients often send anyway. Each is accepted only with its default value,
 * given here as JSON. */
static const struct {
    const char *name, *value;
} default_only_fields[] = {
    {"best_of", "1"},
    {"documents", "[]"},
    {"echo", "false"},
    {"function_call", "\"none\""},
    {"functions", "[]"},
    {"include_reasoning", "true"},
    {"mm_processor_kwargs", "{}"},
    {"modalities", "[\"text\"]"},
    {"return_token_strs", "false"},
    {"spaces_between_special_tokens", "true"},
    {"suffix", "\"\""},
    {"typical_p", "1"},
    {"use_beam_search", "false"},
    {"verbosity", "\"medium\""},
    {"vllm_xargs", "{}"},
};

/* Refuses an unsupported field, unless it is in default_only_fields and has its default value. */
static void refuse_unless_default(ls_fields *fields, const char *name, bool is_chat) {
    for (int i = 0; i < LS_COUNT(default_only_fields); i++) {
        if (strcmp(name, default_only_fields[i].name) != 0)
            continue;
        require_default(fields, name, default_only_fields[i].value);
        return;
    }
    if (is_listed(is_chat ? completion_fields : chat_fields, name))
        ls_fields_fail(fields, "the field \"%s\" is not allowed in a %s request", name,
                       is_chat ? "chat" : "completion");
    else
        ls_fields_fail(fields, "the field \"%.100s\" is not supported", name);
}

void refuse_unsupported_fields(ls_fields *fields, bool is_chat) {
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (fields->object, name, value)
        if (!fields->failed && !json_is_null(value) && !is_listed(common_fields, name) &&
            !is_listed(ignored_fields, name) &&
            !is_listed(is_chat ? chat_fields : completion_fields, name))
            refuse_unless_default(fields, name, is_chat);
}
