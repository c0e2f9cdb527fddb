/* The `serve` command. Every rank loads the model, and rank 0 runs the server's threads until a
 * signal starts a "drain": new requests are refused, and the server exits once the open ones have
 * finished. `given` is the command line's options. */
#include <signal.h>

#include "launch/commands.h"
#include "launch/job.h"
#include "launch/serve/server.h"
#include "parallel/group/group.h"

/* The grammars of all requests together may take this many times --max-body, and so may their
 * tools. */
enum { SHARED_LIMIT_BODIES = 64 };

/* Loads the tokenizer and the chat template before any thread needs them. A model without a
 * tokenizer is served for token ids only, and one without a template for plain prompts only. But a
 * tokenizer.json that cannot be loaded is an error. */
static bool load_tokenizer_and_chat(void *context, const ls_engine *engine, ls_error *error) {
    server *self = context;
    self->engine = engine;
    self->reader = make_reader(engine, &self->given->settings, self->given->defaults);
    self->reader.reports_drafts = true;
    self->reader.refuses_negative_priority =
        self->given->scheduling_policy == FIRST_COME_FIRST_SERVED;
    self->limits.max_bytes = SHARED_LIMIT_BODIES * self->given->max_body_bytes;
    self->service = (api_service){.engine = engine,
                                  .reader = &self->reader,
                                  .model_name = json_array_get(self->model_names, 0),
                                  .accepted_names = self->model_names,
                                  .can_stream = true,
                                  .limits = &self->limits,
                                  .defers_grammars = true,
                                  .max_body_bytes = self->given->max_body_bytes,
                                  .max_response_bytes = self->given->max_response_bytes};
    if (!use_chat_template(&self->reader, self->given->chat_template, error))
        return false;
    if (!get_tokenizer(&self->reader, error) &&
        ls_file_exists(self->reader.folder, "tokenizer.json"))
        return false;
    if (!get_chat_template(&self->reader, error))
        fprintf(stderr, "Chats    will be refused: %s\n", error->message);
    return true;
}

/* Runs on every rank, once the model is loaded. Rank 0 creates the event loop, which handles
 * SIGTERM and SIGUSR1 by draining. The other ranks ignore both, because rank 0 tells them when to
 * exit. */
static void set_up_signals(void *context) {
    server *self = context;
    signal(SIGTERM, SIG_IGN);
    signal(SIGUSR1, SIG_IGN);
    if (ls_group_self(self->group)->rank == 0)
        open_event_loop(self);
}

/* Runs on rank 0. Starts the workers and the HTTP event loop, steps the engine on this thread until
 * the server has drained, and then joins the other threads. */
static bool run_server_threads(void *context, ls_engine *engine, ls_error *error) {
    server *self = context;
    watch_json_allocations();
    init_queue(&self->engine_queue, NULL);
    start_workers(self);
    bool ok = start_event_loop(self, error);
    if (ok) {
        fprintf(stderr, "Ready    %s\n", self->listener.url);
        run_engine_loop(self, engine);
    }
    stop_workers(self);
    close_event_loop(self);
    return ok;
}

/* Returns a new list of the names under which the model is served. */
static json_t *list_model_names(const options *given) {
    text_list names = given->served_names;
    if (names.count == 0)
        names = (text_list){{given->settings.model}, 1};
    json_t *list = json_array();
    for (int i = 0; i < names.count; i++)
        json_array_append_new(list, to_json_string(ls_span_of(names.values[i])));
    return list;
}

/* Rank 0 binds the port first, so that a mistake in the address or the keys is reported early.
 * run_job then loads the model on all ranks; on rank 0, it calls `prepare` before that and `lead`
 * after it. */
bool run_serve(ls_group *group, const options *given, ls_error *error) {
    server self = {.given = given,
                   .group = group,
                   .model_names = list_model_names(given),
                   .listener.socket_fd = -1};
    bool ok = ls_group_self(group)->rank > 0 || open_listener(given, &self.listener, error);
    job work = {.prepare = load_tokenizer_and_chat,
                .lead = run_server_threads,
                .context = &self,
                .loaded = set_up_signals};
    ok = ls_group_all_ok(group, ok, error) && run_job(group, &given->settings, work, error);
    free(self.metrics.replicas);
    free_listener(&self.listener);
    free_reader(&self.reader);
    json_decref(self.model_names);
    return ok;
}
