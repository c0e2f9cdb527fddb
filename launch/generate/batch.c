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
typedef struct batch_entry batch_entry;

/* Each prompt of a line is a request of its own to the engine, with this as its context. */
typedef struct {
    batch_entry *entry;
    int prompt;
} prompt_context;

/* One request, from its submission until its answer has been written. */
struct batch_entry {
    batch *batch;
    size_t index; /* among the input's requests */
    fingerprint fingerprint;
    line_request request;
    prompt_context *prompts;
    int prompt_count, submitted_prompts, finished_prompts;
    json_t *answer; /* NULL until the request has finished */
};

struct batch {
    const line_reader *reader;
    answer_file *output;
    size_t next_index; /* the first of the input's requests that has not been looked at */
    /* The rest leaves out the requests whose answers a resumed job has kept. */
    batch_entry **entries; /* in the order of submission */
    bool has_prompts_left; /* the last entry has prompts that have not been submitted */
    size_t submitted, finished, written, failed;
    size_t generated_tokens;
};

/* Frees what the entry holds apart from its answer. */
static void free_request_state(batch_entry *self) {
    free_line_request(&self->request);
    free(self->prompts);
}

/* Once all of the entry's prompts have finished, builds its answer and frees the rest. */
static void finish_entry_if_done(batch_entry *self) {
    if (self->finished_prompts < self->prompt_count)
        return;
    self->answer = line_answer(&self->request);
    self->batch->failed += is_error_answer(self->answer);
    self->batch->finished++;
    free_request_state(self);
}

/* The engine's callback, which records a token. */
static void on_event(void *context, const ls_event *event) {
    const prompt_context *source = context;
    batch_entry *self = source->entry;
    record_event(&self->request.call.response.result, source->prompt, event);
    self->batch->generated_tokens += !event->of_prompt && event->token >= 0;
    self->finished_prompts += event->last;
    finish_entry_if_done(self);
}

/* Parses and tokenizes the next line that has no answer. A line that is refused, or that has
 * nothing to generate, gets its answer at once. */
static void read_next_line(batch *self) {
    while (has_answer(self->output, self->next_index))
        self->next_index++;
    batch_entry *entry = ls_alloc(1, sizeof *entry);
    *entry = (batch_entry){.batch = self, .index = self->next_index++};
    self->entries[self->submitted++] = entry;
    line_request *request = &entry->request;
    bool ok = read_line_request(self->reader, entry->index, request);
    if (self->output->resumable)
        entry->fingerprint =
            make_fingerprint(&self->output->job, request->line, ok ? &request->call.parsed : NULL);
    entry->prompt_count = ok ? count_prompts(request) : 0;
    entry->prompts = ls_alloc(entry->prompt_count, sizeof *entry->prompts);
    self->has_prompts_left = entry->prompt_count > 0;
    finish_entry_if_done(entry);
}

/* Submits prompts one at a time, since a line may have more of them than the queue holds. */
static void submit_next_prompt(batch *self, ls_engine *engine) {
    batch_entry *entry = self->entries[self->submitted - 1];
    api_call *call = &entry->request.call;
    int prompt = entry->submitted_prompts;
    entry->prompts[prompt] = (prompt_context){entry, prompt};
    ls_request request =
        make_engine_request(&call->parsed, prompt, on_event, &entry->prompts[prompt]);
    if (!ls_engine_submit(engine, &request, &call->error)) {
        fail_call(call, STATUS_BAD_REQUEST, call->error.message);
        entry->prompt_count = prompt;
    } else if (entry->submitted_prompts++ == 0) {
        start_line_output(&entry->request);
    }
    self->has_prompts_left = entry->submitted_prompts < entry->prompt_count;
    finish_entry_if_done(entry);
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

bool answer_batch(const ls_group *group, ls_engine *engine, const line_reader *reader,
                  answer_file *output, ls_error *error) {
    const input *file = reader->file;
    size_t unanswered = file->count - output->kept;
    batch self = {
        .reader = reader, .output = output, .entries = ls_alloc(unanswered, sizeof(batch_entry *))};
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
        while ((self.has_prompts_left || self.submitted < unanswered) &&
               ls_engine_requests(engine) < max_requests && !ls_engine_queue_is_full(engine))
            if (self.has_prompts_left)
                submit_next_prompt(&self, engine);
            else
                read_next_line(&self);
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
