/* Runs a file of JSON requests, one on each line. An "answer" is the JSON line that is written for
 * a request: its output or its error. A `batch` is the whole file's progress, and a `batch_entry`
 * is one request from its submission until its answer has been written. */
#include "launch/generate/batch.h"

#include <stdlib.h>

#include "base/host.h"
#include "launch/cli/display.h"
#include "launch/cli/standard_output.h"
#include "launch/generate/answers.h"
#include "launch/job.h"

typedef struct batch batch;

/* One request, from its submission until its answer has been written. */
typedef struct {
    batch *batch;
    size_t index; /* among the input's requests */
    input_line line;
    fingerprint fingerprint;
    json_t *id_object; /* an object with only the request's `id`, which the answer repeats */
    parsed_request request;
    request_output result;
    json_t *answer; /* NULL until the request has finished */
} batch_entry;

struct batch {
    const input *file;
    answer_file *output;
    size_t next_index; /* the first of the input's requests that has not been looked at */
    /* The rest leaves out the requests whose answers a resumed job has kept. */
    batch_entry **entries; /* in the order of submission */
    size_t submitted, finished, written, failed;
    size_t generated_tokens;
};

/* Frees what the entry holds apart from its answer. */
static void free_request_state(batch_entry *self) {
    free_request_output(&self->result);
    free_request(&self->request);
    json_decref(self->id_object);
}

/* Builds the entry's answer, which is an error unless `problem` is NULL, and frees the rest. */
static void finish_entry(batch_entry *self, const ls_error *problem) {
    self->answer = problem ? error_answer(self->id_object, self->line, problem)
                           : success_answer(self->id_object, &self->result);
    self->batch->failed += problem != NULL;
    self->batch->finished++;
    free_request_state(self);
}

/* The engine's callback: records a token, and builds the answer after the request's last event. A
 * line has only one prompt, number 0. */
static void on_event(void *context, const ls_event *event) {
    batch_entry *self = context;
    record_event(&self->result, 0, event);
    self->batch->generated_tokens += !event->of_prompt && event->token >= 0;
    if (event->last)
        finish_entry(self, self->result.failure);
}

/* Parses and tokenizes the next line that has no answer, and submits it to the engine. A line that
 * is refused gets an error as its answer at once. */
static void submit_next_line(batch *self, ls_engine *engine, request_reader *reader) {
    while (has_answer(self->output, self->next_index))
        self->next_index++;
    size_t index = self->next_index++;
    input_line line = self->file->lines[index];
    batch_entry *entry = ls_alloc(1, sizeof *entry);
    self->entries[self->submitted++] = entry;
    ls_error problem;
    json_t *body = parse_line(line, &problem);
    *entry = (batch_entry){.batch = self,
                           .index = index,
                           .line = line,
                           .id_object = json_pack("{s:O*}", "id", json_object_get(body, "id"))};
    bool ok = body && read_request(reader, body, FOR_GENERATE, &entry->request, &problem);
    json_decref(body);
    if (self->output->resumable)
        entry->fingerprint =
            make_fingerprint(&self->output->job, line, ok ? &entry->request : NULL);
    if (ok) {
        ls_request request = make_engine_request(&entry->request, 0, on_event, entry);
        ok = ls_engine_submit(engine, &request, &problem);
    }
    if (ok)
        entry->result = start_request_output(&entry->request);
    else
        finish_entry(entry, &problem);
}

static void free_entry(batch_entry *self) {
    if (!self->answer)
        free_request_state(self);
    json_decref(self->answer);
    free(self);
}

/* Writes the finished answers that are next in the file's order. */
static bool write_finished_answers(batch *self, ls_error *error) {
    for (; self->written < self->submitted && self->entries[self->written]->answer;
         self->written++) {
        batch_entry *next = self->entries[self->written];
        if (!self->output->path) /* the answers may share the terminal with the progress bar */
            hide_bar();
        if (!add_answer(self->output, next->index, &next->fingerprint, next->answer, error))
            return false;
        free_entry(next);
    }
    return true;
}

bool answer_batch(const ls_group *group, ls_engine *engine, request_reader *reader,
                  const input *file, answer_file *output, ls_error *error) {
    size_t unanswered = file->count - output->kept;
    batch self = {
        .file = file, .output = output, .entries = ls_alloc(unanswered, sizeof(batch_entry *))};
    /* Lines are parsed and tokenized only a little ahead of the engine. */
    const ls_summary *summary = ls_engine_summary(engine);
    int max_requests = 2 * summary->max_batch * summary->replicas;
    double start_s = ls_seconds();
    if (file->count == 0)
        fputs("Requests none in the input\n", stderr);
    if (!output->path && is_standard_output_unchecked())
        fputs(
            "Answers  go through the launcher, which may not report a full disk; prefer --output\n",
            stderr);
    if (output->kept > 0)
        fprintf(stderr, "Resuming %zu of %zu requests have their answers in %s\n", output->kept,
                file->count, output->path);
    bool ok = true;
    while (ok && self.written < unanswered) {
        while (self.submitted < unanswered && ls_engine_requests(engine) < max_requests &&
               !ls_engine_queue_is_full(engine))
            submit_next_line(&self, engine, reader);
        step_or_abort(group, engine);
        ok = write_finished_answers(&self, error);
        size_t done = output->kept + self.finished;
        show_bar("Requests", (double)done / (double)file->count, self.written == unanswered,
                 "%zu of %zu, %.1f tokens/s", done, file->count,
                 (double)self.generated_tokens / (ls_seconds() - start_s));
    }
    ls_counters counters = ls_engine_counters(engine);
    if (ok && counters.cached_tokens + counters.preemptions > 0)
        fprintf(stderr,
                "Reuse    %lld prompt tokens were cached; %lld preemptions; %lld tokens came back "
                "from the host\n",
                (long long)counters.cached_tokens, (long long)counters.preemptions,
                (long long)counters.restored_tokens);
    if (ok && counters.draft_tokens > 0)
        fprintf(stderr, "Drafts   %lld of %lld draft tokens were accepted\n",
                (long long)counters.accepted_tokens, (long long)counters.draft_tokens);
    for (size_t i = self.written; i < self.submitted; i++)
        free_entry(self.entries[i]);
    free((void *)self.entries);
    if (!ok)
        return false;
    bool is_sorted = finish_appending(output, error);
    if (!is_sorted && self.failed > 0) /* the count of failures is about to replace this error */
        show_error(error);
    return check_none_failed(self.failed, file, error) && is_sorted;
}
