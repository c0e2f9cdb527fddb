/* `serve`: from the options to a drained server. */
#include <signal.h>

#include "launch/commands.h"
#include "launch/job.h"
#include "launch/serve/server.h"
#include "parallel/group/group.h"

/* A model without a tokenizer takes token ids, and one without a template plain prompts. */
static bool prepare(void *context, const ls_engine *engine, ls_error *error) {
    server *self = context;
    self->engine = engine;
    self->reader = reader_for(engine, &self->given->settings, self->given->defaults);
    if (!need_tokenizer(&self->reader, error) &&
        ls_file_exists(self->reader.folder, "tokenizer.json"))
        return false;
    if (!need_chat(&self->reader, error))
        fprintf(stderr, "Chats    will be refused: %s\n", error->message);
    return true;
}

/* Only rank 0 acts on these, and it tells the others when to end. */
static void take_signals(void *context) {
    server *self = context;
    signal(SIGTERM, SIG_IGN);
    signal(SIGUSR1, SIG_IGN);
    if (ls_group_self(self->group)->rank == 0)
        open_desk(self);
}

static bool serve(void *context, ls_engine *engine, ls_error *error) {
    server *self = context;
    open_mailbox(&self->to_driver, NULL);
    start_clerks(self);
    bool ok = start_desk(self, error);
    if (ok) {
        fprintf(stderr, "Ready    %s\n", self->entrance.url);
        drive(self, engine);
    }
    stop_clerks(self);
    close_desk(self);
    return ok;
}

bool run_serve(ls_group *group, const options *given, ls_error *error) {
    const char *name = given->served_name ? given->served_name : given->settings.model;
    server self = {.given = given,
                   .group = group,
                   .name = string_of(ls_span_of(name)),
                   .entrance.socket_fd = -1};
    bool ok = ls_group_self(group)->rank > 0 || open_entrance(given, &self.entrance, error);
    ok = ls_group_agree(group, ok, error) &&
         run_job(group, &given->settings, (job){prepare, serve, &self, take_signals}, error);
    free_entrance(&self.entrance);
    free_reader(&self.reader);
    json_decref(self.name);
    return ok;
}
