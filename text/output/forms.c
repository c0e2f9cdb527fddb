#include "text/output/forms.h"

#include "base/numbers.h"
#include "text/tokenizer/tokenizer.h"

#define ANY_SPACE LS_TOLERATED(" ")

#define KIMI_ID LS_ID("functions." LS_NAME ":" LS_DIGITS)

/* In gpt-oss's header, the recipient stands before or after the channel. A type may follow. */
#define HARMONY_RECIPIENT " to=functions." LS_NAME
#define HARMONY_CHANNEL "<|channel|>" LS_EITHER("commentary", "analysis")
#define HARMONY_ADDRESS                                                                            \
    LS_EITHER(HARMONY_CHANNEL HARMONY_RECIPIENT, HARMONY_RECIPIENT HARMONY_CHANNEL)
#define HARMONY_TYPE                                                                               \
    LS_OPTIONAL(LS_EITHER(" " LS_OPTIONAL("<|constrain|>"), "<|constrain|>")                       \
                    ANY_SPACE LS_EITHER("json", "code"))

/* In both tables, a template takes the last row that fits it. */
const ls_reasoning_form ls_reasoning_forms[] = {
    [LS_REASONING_THINK] = {.signature = {"think>"}, .open = "<think>", .close = "</think>"},
    [LS_REASONING_MISTRAL] = {.signature = {"[THINK]"}, .open = "[THINK]", .close = "[/THINK]"},
    [LS_REASONING_GEMMA4] = {.signature = {"<|channel>"},
                             .open = "<|channel>thought\n",
                             .close = "<channel|>"},
    [LS_REASONING_GRANITE] = {.signature = {"<think></think>", "<response></response>"},
                              .open = "<think>",
                              .close = "</think>",
                              .content_open = "<response>",
                              .content_close = "</response>"},
    [LS_REASONING_HARMONY] = {.signature = {"<|channel|>", "<|message|>"},
                              .open = "<|channel|>analysis<|message|>",
                              .close = "<|end|>",
                              .content_open = "<|channel|>" LS_EITHER("final", "commentary")
                                  HARMONY_TYPE "<|message|>",
                              .content_close = "<|end|>",
                              .next_message = "<|start|>assistant"},
};

const ls_call_form ls_call_forms[] = {
    [LS_TOOL_CALLS_HERMES] = {.signature = {"<tool_call>"},
                              .shape = LS_CALL_IS_JSON,
                              .open = "<tool_call>\n",
                              .arguments_key = "arguments",
                              .close = "\n</tool_call>",
                              .block_separator = "\n",
                              .needs_close = true},

    /* "ipython" is Llama 3's role for the results of tools. */
    [LS_TOOL_CALLS_LLAMA3] = {.signature = {"ipython", "\"parameters\""},
                              .shape = LS_CALL_IS_JSON,
                              .open = LS_OPTIONAL("<|python_tag|>"),
                              .arguments_key = "parameters",
                              .separator = "; ",
                              .close = LS_TOLERATED("; ") LS_END,
                              .only_at_start = true,
                              .needs_close = true},

    [LS_TOOL_CALLS_QWEN3_CODER] = {.signature = {"<tool_call>", "<function="},
                                   .shape = LS_CALL_HAS_LIST,
                                   .values = {.python = true},
                                   .open = "<tool_call>\n",
                                   .header = "<function=" LS_NAME ">\n",
                                   .key = "<parameter=" LS_KEY ">",
                                   .value_end = "</parameter>\n",
                                   .value_has_own_lines = true,
                                   .footer = "</function>",
                                   .close = "\n</tool_call>",
                                   .block_separator = "\n",
                                   .may_lack_open = true},

    [LS_TOOL_CALLS_GLM45] = {.signature = {"<tool_call>", "</arg_key>"},
                             .shape = LS_CALL_HAS_LIST,
                             .values = {.python = true},
                             .open = "<tool_call>" ANY_SPACE,
                             .header = LS_NAME "\n",
                             .key = "<arg_key>" LS_KEY "</arg_key>\n<arg_value>",
                             .value_end = "</arg_value>\n",
                             .footer = "</tool_call>",
                             .close = "",
                             .block_separator = "\n"},

    [LS_TOOL_CALLS_GLM47] = {.signature = {"<tool_call>", "</arg_key><arg_value>"},
                             .shape = LS_CALL_HAS_LIST,
                             .values = {.python = true},
                             .open = "<tool_call>" ANY_SPACE,
                             .header = LS_NAME,
                             .key = "<arg_key>" LS_KEY "</arg_key>" ANY_SPACE "<arg_value>",
                             .value_end = "</arg_value>" ANY_SPACE,
                             .footer = "</tool_call>",
                             .close = "",
                             .block_separator = ""},

    [LS_TOOL_CALLS_MINIMAX_M2] = {.signature = {"<minimax:tool_call>"},
                                  .shape = LS_CALL_HAS_LIST,
                                  .values = {.python = true},
                                  .open = "<minimax:tool_call>\n",
                                  .header = "<invoke name=\"" LS_NAME "\">\n",
                                  .key = "<parameter name=\"" LS_KEY "\">",
                                  .value_end = "</parameter>\n",
                                  .footer = "</invoke>",
                                  .separator = "\n",
                                  .close = "\n</minimax:tool_call>"},

    [LS_TOOL_CALLS_MISTRAL_LIST] = {.signature = {"[TOOL_CALLS]"},
                                    .shape = LS_CALL_IS_JSON,
                                    .open = "[TOOL_CALLS]" LS_OPTIONAL(" ") "[",
                                    .arguments_key = "arguments",
                                    .last_members = LS_OPTIONAL(", \"id\": \"" LS_WORD "\""),
                                    .separator = ", ",
                                    .close = "]"},

    [LS_TOOL_CALLS_MISTRAL] = {.signature = {"[TOOL_CALLS]", "[ARGS]"},
                               .shape = LS_CALL_HAS_OBJECT,
                               .open = "[TOOL_CALLS]" ANY_SPACE,
                               .header = LS_NAME LS_OPTIONAL("[CALL_ID]" LS_ID(LS_WORD)) "[ARGS]",
                               .close = "",
                               .block_separator = ""},

    /* The template closes the block only if it has several calls. */
    [LS_TOOL_CALLS_DEEPSEEK_V3] = {.signature = {"<｜tool▁calls▁begin｜>"},
                                   .shape = LS_CALL_HAS_OBJECT,
                                   .open = "<｜tool▁calls▁begin｜>",
                                   .header = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>" LS_NAME
                                             "\n```json\n",
                                   .footer = "\n```" ANY_SPACE "<｜tool▁call▁end｜>",
                                   .separator = "\n",
                                   .close = LS_EITHER("<｜tool▁calls▁end｜>", LS_END)},

    [LS_TOOL_CALLS_DEEPSEEK_V31] = {.signature = {"<｜tool▁calls▁begin｜>"},
                                    .shape = LS_CALL_HAS_OBJECT,
                                    .open = "<｜tool▁calls▁begin｜>",
                                    .header = "<｜tool▁call▁begin｜>" LS_NAME "<｜tool▁sep｜>",
                                    .footer = "<｜tool▁call▁end｜>",
                                    .separator = "",
                                    .close = "<｜tool▁calls▁end｜>"},

    [LS_TOOL_CALLS_KIMI_K2] = {.signature = {"<|tool_calls_section_begin|>"},
                               .shape = LS_CALL_HAS_OBJECT,
                               .open = "<|tool_calls_section_begin|>",
                               .header = "<|tool_call_begin|>" ANY_SPACE KIMI_ID ANY_SPACE
                                         "<|tool_call_argument_begin|>",
                               .footer = "<|tool_call_end|>",
                               .separator = "",
                               .close = "<|tool_calls_section_end|>"},

    [LS_TOOL_CALLS_GEMMA4] = {.signature = {"<|tool_call>"},
                              .shape = LS_CALL_HAS_OBJECT,
                              .values = {.python = true, .quote = "<|\"|>"},
                              .open = "<|tool_call>",
                              .header = "call:" LS_NAME,
                              .close = "<tool_call|>",
                              .block_separator = "",
                              .sorts_keys = true},

    [LS_TOOL_CALLS_GRANITE] = {.signature = {"<|tool_call|>"},
                               .shape = LS_CALL_IS_JSON,
                               .open = "<|tool_call|>" ANY_SPACE "[",
                               .arguments_key = "arguments",
                               .separator = ", ",
                               .close = "]"},

    [LS_TOOL_CALLS_PHI4_MINI] = {.signature = {"<|/tool|>"},
                                 .shape = LS_CALL_IS_JSON,
                                 .open = "<|tool_call|>" ANY_SPACE "[",
                                 .arguments_key = "arguments",
                                 .separator = ", ",
                                 .close = "]" LS_OPTIONAL(ANY_SPACE "<|/tool_call|>")},

    [LS_TOOL_CALLS_OLMO3] = {.signature = {"<function_calls>"},
                             .shape = LS_CALL_HAS_LIST,
                             .values = {.python = true},
                             .open = "<function_calls>",
                             .header = LS_NAME "(",
                             .key = LS_TOLERATED(", ") LS_KEY "=",
                             .argument_separator = ", ",
                             .footer = ")",
                             .separator = "\n",
                             .close = "</function_calls>"},

    /* <|call|> is a stop token, so its text does not normally come. */
    [LS_TOOL_CALLS_HARMONY] = {.signature = {"<|channel|>", "<|call|>"},
                               .shape = LS_CALL_HAS_OBJECT,
                               .open = "",
                               .header = HARMONY_ADDRESS HARMONY_TYPE "<|message|>",
                               .close = LS_TOLERATED(LS_EITHER("<|call|>", "<|end|>")),
                               .only_at_start = true},
};

const ls_reasoning_form *ls_reasoning_form_of(const ls_reply_format *format) {
    bool reasons = format->may_reason || format->starts_in_reasoning;
    return reasons ? &ls_reasoning_forms[format->reasoning] : NULL;
}

const ls_call_form *ls_call_form_of(const ls_reply_format *format) {
    return format->tool_calls == LS_TOOL_CALLS_NONE ? NULL : &ls_call_forms[format->tool_calls];
}

bool ls_has_json_arguments(const ls_call_form *form) {
    return form && form->shape != LS_CALL_HAS_LIST && !form->values.quote;
}

int ls_call_markers(const ls_call_form *form, ls_span markers[LS_MAX_CALL_MARKERS]) {
    if (!form || form->only_at_start)
        return 0;
    markers[0] = ls_marker_of(form->open);
    if (!form->may_lack_open)
        return 1;
    markers[1] = ls_marker_of(form->header);
    return 2;
}

static bool any_contains(const char *const *patterns, int count, ls_span text) {
    for (int i = 0; i < count; i++)
        if (patterns[i] && ls_span_contains(ls_span_of(patterns[i]), text))
            return true;
    return false;
}

static bool reasoning_form_has(const ls_reasoning_form *form, ls_span text) {
    const char *patterns[] = {form->open, form->close, form->content_open, form->content_close,
                              form->next_message};
    return any_contains(patterns, LS_COUNT(patterns), text);
}

static bool call_form_has(const ls_call_form *form, ls_span text) {
    /* The parser can do without an `open` that is not searched for. */
    const char *patterns[] = {form->only_at_start ? NULL : form->open,
                              form->close,
                              form->header,
                              form->footer,
                              form->key,
                              form->value_end,
                              form->values.quote};
    return any_contains(patterns, LS_COUNT(patterns), text);
}

bool ls_is_reply_marker(const ls_tokenizer *tokenizer, ls_span token_string) {
    if (token_string.bytes < 3 || !ls_is_one_of(*token_string.text, "<["))
        return false;
    /* Models that have no channels, such as Phi, end their turns with <|end|> too. */
    const ls_reasoning_form *channels = &ls_reasoning_forms[LS_REASONING_HARMONY];
    if (reasoning_form_has(channels, token_string))
        return ls_tokenizer_find(tokenizer, ls_span_of(channels->signature[0])) >= 0;
    bool found = false;
    for (int i = 0; !found && i < LS_REASONING_FORM_COUNT; i++)
        found = reasoning_form_has(&ls_reasoning_forms[i], token_string);
    for (int i = 0; !found && i < LS_CALL_FORM_COUNT; i++)
        found = call_form_has(&ls_call_forms[i], token_string);
    return found;
}
