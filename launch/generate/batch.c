#include "launch/generate/batch.h"

#include <stdlib.h>

#include "base/host.h"
#include "launch/cli/display.h"
#include "launch/generate/answers.h"
#include "launch/job.h"

typedef struct batch batch;

/* A line between its submission and the writing of its answer. */
typedef struct {
    batch *batch;
    input_line line;
    json_t *body; /* only its id, once it is read */
    parsed_request request;
    outcome result;
    json_t *answer; /* once it is finished */
} entry;

struct batch {
    entry **entries; /* [line] */
    size_t submitted, finished, written, failed, tokens;
};

static void free_work(entry *self) {
    free_outcome(&self->result);
    free_request(&self->request);
    json_decref(self->body);
}

static void finish_entry(entry *self, const ls_error *problem) {
    self->answer = problem ? error_answer(self->body, self->line, problem)
                           : whole_answer(self->body, &self->result);
    self->batch->failed += problem != NULL;
    self->batch->finished++;
    free_work(self);
}

static void on_event(void *context, const ls_event *event) {
    entry *self = context;
    record_event(&self->result, 0, event);
    self->batch->tokens += !event->of_prompt && event->token >= 0;
    if (event->last)
        finish_entry(self, self->result.broken ? &(ls_error){BROKEN_MESSAGE} : NULL);
}

static void submit_line(batch *self, ls_engine *engine, request_reader *reader, input_line line) {
    entry *added = self->entries[self->submitted++] = ls_alloc(1, sizeof *added);
    ls_error problem;
    json_t *body = parse_line(line, &problem);
    *added = (entry){self, line, .body = json_pack("{s:O*}", "id", json_object_get(body, "id"))};
    bool ok = body && read_request(reader, body, FOR_LINE, &added->request, &problem);
    json_decref(body);
    if (ok) {
        ls_request request = request_of(&added->request, 0, on_event, added);
        ok = ls_engine_submit(engine, &request, &problem);
    }
    if (ok)
        added->result = start_outcome(&added->request);
    else
        finish_entry(added, &problem);
}

static void free_entry(entry *self) {
    if (!self->answer)
        free_work(self);
    json_decref(self->answer);
    free(self);
}

static bool write_finished(batch *self, const answer_file *output, ls_error *error) {
    for (; self->written < self->submitted && self->entries[self->written]->answer;
         self->written++) {
        entry *next = self->entries[self->written];
        if (!output->path)
            hide_bar();
        add_answer(output, next->line, json_incref(next->answer));
        free_entry(next);
    }
    return flush_output(output->file, error);
}

bool answer_batch(const ls_group *group, ls_engine *engine, request_reader *reader,
                  const input *file, const answer_file *output, ls_error *error) {
    batch self = {.entries = ls_alloc(file->count, sizeof(entry *)), .failed = output->failed};
    self.submitted = self.finished = self.written = output->answered;
    /* Lines are parsed and tokenized only a little ahead of the engine. */
    int most_requests = 2 * ls_engine_summary(engine)->max_batch;
    double start_s = ls_seconds();
    if (file->count == 0)
        fputs("Requests none in the input\n", stderr);
    if (output->answered > 0)
        fprintf(stderr, "Resuming %zu of %zu requests have their answers in %s\n", output->answered,
                file->count, output->path);
    bool ok = true;
    while (ok && self.written < file->count) {
        while (self.submitted < file->count && ls_engine_requests(engine) < most_requests &&
               !ls_engine_queue_is_full(engine))
            submit_line(&self, engine, reader, file->lines[self.submitted]);
        step_or_abort(group, engine);
        ok = write_finished(&self, output, error);
        show_bar("Requests", (double)self.finished / (double)file->count,
                 self.written == file->count, "%zu of %zu, %.1f tokens/s", self.finished,
                 file->count, (double)self.tokens / (ls_seconds() - start_s));
    }
    ls_counters counters = ls_engine_counters(engine);
    if (ok && counters.cached_tokens + counters.preemptions > 0)
        fprintf(stderr,
                "Reuse    %lld prompt tokens were cached; %lld preemptions; %lld tokens came back "
                "from the host\n",
                (long long)counters.cached_tokens, (long long)counters.preemptions,
                (long long)counters.restored_tokens);
    for (size_t i = self.written; i < self.submitted; i++)
        free_entry(self.entries[i]);
    free((void *)self.entries);
    return ok && all_answered(self.failed, file, error);
}
