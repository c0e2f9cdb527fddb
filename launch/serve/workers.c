/* The work whose size a client chooses: reading bodies, and writing whole answers. */
#include "launch/serve/server.h"

#include <sys/resource.h>
#include <unistd.h>

#include "base/numbers.h"

enum { LARGE_NICENESS = 10 };

static bool detokenize(exchange *self, ls_fields *fields) {
    request_reader *reader = &self->server->reader;
    if (!json_is_array(ls_field(fields, "tokens")))
        ls_fields_reject(fields, "tokens", ls_field(fields, "tokens"), "a list of token ids");
    int count = 0;
    int32_t *ids = ls_field_tokens(fields, "tokens", &count);
    ls_buffer text = {0};
    if (!fields->failed && need_tokenizer(reader, fields->error) &&
        ls_tokenizer_detokenize(reader->tokenizer, ids, count, &text, fields->error))
        self->answer = json_body(json_pack("{s:o}", "prompt", string_of(ls_contents(&text))));
    free(text.text);
    free(ids);
    return self->answer;
}

static bool tokenize(exchange *self, json_t *body) {
    request_reader *reader = &self->server->reader;
    if (!read_request(reader, body, FOR_TOKENS, &self->request, &self->problem))
        return false;
    const parsed_prompt *prompt = self->request.prompts;
    self->answer =
        json_body(json_pack("{s:I, s:i, s:o}", "count", (json_int_t)prompt->tokens.count,
                            "max_model_len", reader->max_context, "tokens", prompt_ids_of(prompt)));
    return true;
}

static bool prepare_to_run(exchange *self, json_t *body) {
    server *to = self->server;
    parsed_request *request = &self->request;
    if (!read_request(&to->reader, body, self->kind == CHAT ? FOR_CHAT : FOR_COMPLETION, request,
                      &self->problem))
        return false;
    /* A salt divides a key's prefixes further, and cannot reach another key's. */
    char *tenant = ls_format("%d:%s", self->key, request->tenant ? request->tenant : "");
    free(request->tenant);
    request->settings.tenant = request->tenant = tenant;
    request->wants_token_ids |= !request->wants_text;
    return check_request(to->engine, request, &self->problem);
}

/* Returns the status of a refusal, or 0. */
static int act_on(exchange *self, json_t *body) {
    const json_t *name = self->server->name;
    ls_fields fields = {body, &self->problem, false};
    const char *model = ls_field_text(&fields, "model", "");
    if (*model && !json_equal(ls_field(&fields, "model"), name)) {
        ls_error_set(&self->problem, "the model \"%.200s\" does not exist; this server has \"%s\"",
                     model, json_string_value(name));
        return HTTP_NOTFOUND;
    }
    bool ok = !fields.failed && (self->kind == DETOKENIZE      ? detokenize(self, &fields)
                                 : self->kind == TOKENIZE_TEXT ? tokenize(self, body)
                                                               : prepare_to_run(self, body));
    return ok ? 0 : HTTP_BADREQUEST;
}

static void read_body(exchange *self) {
    const char *text = (const char *)evbuffer_pullup(self->body, -1);
    json_t *body =
        parse_body((ls_span){text ? text : "", evbuffer_get_length(self->body)}, &self->problem);
    self->status = body ? act_on(self, body) : HTTP_BADREQUEST;
    json_decref(body);
}

static void *run_clerk(void *context) {
    const clerk *self = context;
    server *to = self->server;
    if (self->lane == LARGE) /* on the CPU, decoding wants the same cores */
        setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, 0) + LARGE_NICENESS);
    letter *next = NULL;
    for (; (next = take_letter(&to->to_clerks[self->lane]))->kind != STOP; free(next)) {
        exchange *task = next->about;
        bool wanted = !task->abandoned;
        if (wanted && next->kind == READ)
            read_body(task);
        else if (wanted)
            task->answer = json_body(whole_output(&task->output));
        if (wanted && !task->status && !task->answer)
            post(&to->to_driver, RUN, task);
        else
            post(&to->to_desk, DONE, task);
    }
    free(next);
    return NULL;
}

void start_clerks(server *self) {
    for (int lane = 0; lane < LANES; lane++)
        open_mailbox(&self->to_clerks[lane], NULL);
    for (int i = 0; i < LS_COUNT(self->clerks); i++) {
        self->clerks[i] = (clerk){.server = self, .lane = i % LANES};
        self->clerks[i].thread = ls_start_thread(run_clerk, &self->clerks[i]);
    }
}

void stop_clerks(server *self) {
    for (int i = 0; i < LS_COUNT(self->clerks); i++)
        post(&self->to_clerks[self->clerks[i].lane], STOP, NULL);
    for (int i = 0; i < LS_COUNT(self->clerks); i++)
        pthread_join(self->clerks[i].thread, NULL);
}
