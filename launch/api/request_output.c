/* Collects a request's output. An "event" is the engine's report of one generated token, of one
 * prompt token's logprob, or of an end without a token. A "choice" is one of the `n` outputs of a
 * prompt, and its reply parser splits its text into content, reasoning and tool calls. */
#include "launch/api/request_output.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <time.h>

#include "base/numbers.h"
#include "text/unicode.h"

json_t *to_json_string(ls_span text) {
    ls_buffer valid = {0};
    ls_append_valid_utf8(&valid, text);
    json_t *string = json_stringn_nocheck(ls_contents(&valid).text, valid.bytes);
    free(valid.text);
    return string;
}

json_t *unique_id(const char *prefix) {
    static _Atomic uint64_t count;
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    uint64_t now_ns = (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
    return json_sprintf("%s%016" PRIx64, prefix, ls_random(now_ns, count++));
}

static output_block *add_block(choice_output *choice, block_kind kind) {
    choice->blocks = ls_reserve(choice->blocks, &choice->block_capacity, choice->block_count + 1,
                                sizeof(output_block));
    choice->blocks[choice->block_count] = (output_block){.kind = kind};
    choice->block_bytes += sizeof(output_block);
    return &choice->blocks[choice->block_count++];
}

/* Appends text to the last block, or to a new one if the last is of another kind. */
static void append_to_block(choice_output *choice, block_kind kind, ls_span text) {
    if (choice->block_count == 0 || choice->blocks[choice->block_count - 1].kind != kind)
        add_block(choice, kind);
    ls_append(&choice->blocks[choice->block_count - 1].text, text);
    choice->block_bytes += text.bytes;
}

/* Adds a tool call, or a piece of one. A call keeps the id that the model has given it, because
 * such a model expects that id back. */
static void add_call_part(choice_output *choice, const ls_reply_part *part) {
    bool starts_call = part->kind == LS_PART_TOOL_CALL || part->kind == LS_PART_CALL_START;
    if (starts_call)
        choice->drops_call = choice->call_count == choice->max_calls;
    if (choice->drops_call)
        return;
    if (starts_call) {
        output_block *call = add_block(choice, CALL_BLOCK);
        call->name = to_json_string((ls_span){part->name, part->name_bytes});
        call->id =
            part->id ? to_json_string((ls_span){part->id, part->id_bytes}) : unique_id("call_");
        choice->call_count++;
    }
    if (part->text_bytes > 0)
        append_to_block(choice, CALL_BLOCK, (ls_span){part->text, part->text_bytes});
    choice->blocks[choice->block_count - 1].is_incomplete = part->incomplete;
}

/* The reply parser's callback: adds content, reasoning or a tool call to the choice. */
static void on_reply_part(void *context, const ls_reply_part *part) {
    choice_output *choice = context;
    ls_span text = {part->text, part->text_bytes};
    bool is_reasoning = part->kind == LS_PART_REASONING;
    if (is_reasoning)
        choice->reasoning_tokens = choice->generated_tokens;
    if (!is_reasoning && part->kind != LS_PART_CONTENT)
        add_call_part(choice, part);
    else if (choice->wants_blocks)
        append_to_block(choice, is_reasoning ? REASONING_BLOCK : TEXT_BLOCK, text);
    else
        ls_append(is_reasoning ? &choice->reasoning : &choice->text, text);
}

request_output start_request_output(const parsed_request *request) {
    int n = request->settings.choices;
    request_output self = {.request = request,
                           .choices = ls_alloc(request->prompt_count * n, sizeof(choice_output)),
                           .choice_count = request->prompt_count * n,
                           .prompt_logprobs = ls_alloc(request->prompt_count, sizeof(token_list)),
                           .cached_by_prompt = ls_alloc(request->prompt_count, sizeof(int))};
    ls_reply_format format = request->reply_format;
    format.streams_calls = request->streams;
    for (int prompt = 0; prompt < request->prompt_count; prompt++)
        self.prompt_tokens += (json_int_t)request->prompts[prompt].tokens.count;
    for (int i = 0; i < self.choice_count; i++) {
        choice_output *choice = &self.choices[i];
        choice->wants_blocks = request->wants_blocks;
        choice->max_calls = request->single_tool_call ? 1 : INT_MAX;
        choice->parser = ls_reply_parser_create(format, on_reply_part, choice);
    }
    return self;
}

void free_request_output(request_output *self) {
    for (int i = 0; i < self->choice_count; i++) {
        choice_output *choice = &self->choices[i];
        free(choice->text.text);
        free(choice->reasoning.text);
        for (size_t block = 0; block < choice->block_count; block++) {
            free(choice->blocks[block].text.text);
            json_decref(choice->blocks[block].id);
            json_decref(choice->blocks[block].name);
        }
        free(choice->blocks);
        free(choice->tokens.items);
        ls_reply_parser_destroy(choice->parser);
    }
    for (int prompt = 0; self->request && prompt < self->request->prompt_count; prompt++)
        free(self->prompt_logprobs[prompt].items);
    free(self->prompt_logprobs);
    free(self->cached_by_prompt);
    free(self->failure);
    free(self->choices);
}

/* Appends the event's token with its logprob, followed by the top logprobs at its position. */
static void add_token(token_list *list, const ls_event *event) {
    list->top_count = event->top_count;
    size_t first = list->count * (1 + list->top_count);
    list->count++;
    list->items =
        ls_reserve(list->items, &list->capacity, first + 1 + list->top_count, sizeof(ls_candidate));
    list->items[first] = (ls_candidate){event->token, event->logprob};
    for (int i = 0; i < list->top_count; i++)
        list->items[first + 1 + i] = event->top[i];
}

void record_event(request_output *self, int prompt, const ls_event *event) {
    if (event->state == LS_BROKEN && !self->failure) {
        self->non_finite_logits = !event->constraint_error;
        self->failure = ls_alloc(1, sizeof(ls_error));
        ls_error_set(self->failure, "%s",
                     self->non_finite_logits ? NON_FINITE_LOGITS_MESSAGE : event->constraint_error);
    }
    if (self->failure)
        return;
    self->cached_tokens += event->cached_tokens - self->cached_by_prompt[prompt];
    self->cached_by_prompt[prompt] = event->cached_tokens;
    if (event->of_prompt) {
        add_token(&self->prompt_logprobs[prompt], event);
        return;
    }
    choice_output *choice =
        &self->choices[prompt * self->request->settings.choices + event->choice];
    if (event->token >= 0) {
        add_token(&choice->tokens, event);
        self->completion_tokens++;
        choice->generated_tokens++;
    }
    choice->state = event->state;
    choice->matched_stop = event->matched_stop;
    choice->accepted_drafts = event->accepted_drafts;
    choice->rejected_drafts = event->rejected_drafts;
    choice->score = event->score;
    if (self->request->wants_text)
        ls_reply_parser_push(choice->parser, event->text, event->text_bytes,
                             event->state != LS_RUNNING);
}

void clear_sent(choice_output *choice) {
    choice->text.bytes = choice->reasoning.bytes = choice->tokens.count = 0;
    choice->sent_blocks = choice->block_count;
    if (choice->block_count > 0)
        choice->sent_bytes = choice->blocks[choice->block_count - 1].text.bytes;
}

size_t first_open_block(const choice_output *choice) {
    return choice->sent_blocks > 0 ? choice->sent_blocks - 1 : 0;
}

ls_span unsent_text(const choice_output *choice, size_t block) {
    ls_span text = ls_contents(&choice->blocks[block].text);
    return ls_slice(text, block < choice->sent_blocks ? choice->sent_bytes : 0, text.bytes);
}

bool has_unsent_blocks(const choice_output *choice) {
    return choice->sent_blocks < choice->block_count ||
           (choice->block_count > 0 && unsent_text(choice, choice->block_count - 1).bytes > 0);
}

const char *finish_reason(const choice_output *choice) {
    if (choice->state == LS_STOPPED)
        return choice->call_count > 0 ? "tool_calls" : "stop";
    return choice->state == LS_RUNNING ? NULL : "length";
}

/* Returns the draft tokens of speculative decoding, under OpenAI's names for predicted tokens. */
static json_t *draft_counts_json(const request_output *self) {
    json_int_t accepted = 0, rejected = 0;
    for (int i = 0; i < self->choice_count; i++) {
        accepted += self->choices[i].accepted_drafts;
        rejected += self->choices[i].rejected_drafts;
    }
    return json_pack("{s:I, s:I}", "accepted_prediction_tokens", accepted,
                     "rejected_prediction_tokens", rejected);
}

json_t *usage_json(const request_output *self) {
    return json_pack("{s:I, s:I, s:I, s:{s:I}, s:o*}", "prompt_tokens", self->prompt_tokens,
                     "completion_tokens", self->completion_tokens, "total_tokens",
                     self->prompt_tokens + self->completion_tokens, "prompt_tokens_details",
                     "cached_tokens", self->cached_tokens, "completion_tokens_details",
                     self->request->reports_drafts ? draft_counts_json(self) : NULL);
}

json_t *tool_call_json(const output_block *call, ls_span arguments) {
    return json_pack("{s:O, s:s, s:{s:O, s:o}}", "id", call->id, "type", "function", "function",
                     "name", call->name, "arguments", to_json_string(arguments));
}

json_t *tool_calls_json(const choice_output *choice) {
    json_t *calls = json_array();
    for (size_t i = 0; i < choice->block_count; i++)
        json_array_append_new(
            calls, tool_call_json(&choice->blocks[i], ls_contents(&choice->blocks[i].text)));
    return calls;
}

json_t *token_ids_json(const token_list *list) {
    json_t *ids = json_array();
    for (size_t i = 0; i < list->count; i++)
        json_array_append_new(ids, json_integer(token_at(list, i)->token));
    return ids;
}

json_t *prompt_ids_json(const parsed_prompt *prompt) {
    json_t *ids = json_array();
    for (size_t i = 0; i < prompt->tokens.count; i++)
        json_array_append_new(ids, json_integer(prompt->tokens.ids[i]));
    return ids;
}

json_t *append_logprobs(json_t *array, const token_list *list) {
    for (size_t i = 0; i < list->count; i++)
        json_array_append_new(array, json_real(token_at(list, i)->logprob));
    return array;
}

json_t *completion_text(const ls_buffer *echo, const choice_output *choice) {
    ls_buffer text = {0};
    ls_append(&text, ls_contents(echo));
    ls_append(&text, ls_contents(&choice->text));
    json_t *string = json_stringn_nocheck(text.text, text.bytes);
    free(text.text);
    return string;
}
