/* The `generate` command: it streams the text for one --prompt, or reads a file of requests
 * (--input) and writes an "answer", a JSON line, for each. `given` is the command line's options,
 * and its `defaults` are the request fields among them. Only rank 0 handles requests. */
#include "base/host.h"
#include "base/numbers.h"
#include "launch/commands.h"
#include "launch/generate/answers.h"
#include "launch/generate/batch.h"
#include "launch/generate/resume.h"
#include "launch/generate/timing.h"
#include "launch/job.h"
#include "parallel/group/group.h"

typedef struct {
    ls_group *group;
    const options *given;
    request_reader reader;

    /* Used with --input. */
    input file;
    line_reader lines;
    answer_file output;

    /* Used with --prompt. */
    json_t *body;
    parsed_request prompt;
    reply_timing timing;
} generate_state;

/* Reads --input and opens --output, or makes a request body of --prompt. This comes first, so that
 * a mistake is reported before the model is looked for or downloaded. */
static bool read_requests(generate_state *self, ls_error *error) {
    const options *given = self->given;
    if (given->input)
        return read_input(given->input, &self->file, error) &&
               open_answers(given->output, given->input, &self->output, error);
    self->body = read_prompt_option(given->prompt, given->chat, error);
    return self->body;
}

/* Counts the sequences of all requests, so that the engine reserves little memory for a small job.
 * Without input lines, it counts those of --prompt. Counting stops once the total is past any
 * default batch size. */
static int count_sequences(const generate_state *self) {
    const int count_limit = 1024;
    int sequences = self->file.count == 0 ? max_sequences_of(NULL, self->given->defaults) : 0;
    for (size_t i = 0; i < self->file.count && sequences < count_limit; i++)
        sequences += max_sequences_of_line(self->file.lines[i], self->given->defaults);
    return sequences;
}

/* Tells whether the command line has an option that makes sense only with sampling. */
static bool asks_for_sampling(const json_t *defaults) {
    static const char *const fields[] = {"top_k", "top_p", "min_p", "seed"};
    for (int i = 0; i < LS_COUNT(fields); i++)
        if (json_object_get(defaults, fields[i]))
            return true;
    return false;
}

/* Runs before the weights are loaded: reads the answers to resume from, or reads and checks
 * --prompt. */
static bool prepare_requests(void *context, const ls_engine *engine, ls_error *error) {
    generate_state *self = context;
    const ls_summary *summary = ls_engine_summary(engine);
    self->reader = make_reader(engine, &self->given->settings, self->given->defaults);
    if (!use_chat_template(&self->reader, self->given->chat_template, error))
        return false;
    if (!self->body) { /* --input */
        self->lines =
            make_line_reader(&self->file, engine, &self->reader, self->given->settings.model);
        return !self->output.resumable ||
               (digest_job(self->given, summary, &self->output.job, error) &&
                read_stored_answers(&self->output, &self->lines, error));
    }
    /* Request lines sample by default, as in OpenAI's API. But --prompt follows transformers'
     * generate(), which is greedy unless the checkpoint or the user asks for sampling. */
    if (!summary->samples && !asks_for_sampling(self->given->defaults))
        self->reader.sampler.temperature = 0;
    return read_request(&self->reader, self->body, FOR_GENERATE, &self->prompt, error) &&
           check_request(engine, &self->prompt, error);
}

/* The engine's callback for --prompt: prints each token's text, and notes when the first came. */
static void print_event(void *context, const ls_event *event) {
    generate_state *self = context;
    time_event(&self->timing, event);
    fwrite(event->text, 1, event->text_bytes, stdout);
    if (event->state != LS_RUNNING)
        putchar('\n');
}

/* Generates for --prompt, printing the text as it comes and then the timings on standard error. */
static bool stream_prompt(void *context, ls_engine *engine, ls_error *error) {
    generate_state *self = context;
    ls_request request = make_engine_request(&self->prompt, 0, print_event, self);
    self->timing = start_timing();
    if (!ls_engine_submit(engine, &request, error))
        return false;
    while (ls_engine_requests(engine) > 0) {
        step_or_abort(self->group, engine);
        if (!flush_output(stdout, error))
            return false;
    }
    if (!check_not_broken(&self->timing, error))
        return false;
    show_timing(&self->timing, &request,
                self->timing.state == LS_AT_LENGTH ? ", cut at --max-tokens" : "");
    return true;
}

static bool answer_input_file(void *context, ls_engine *engine, ls_error *error) {
    generate_state *self = context;
    return check_stored_weights(&self->output, error) && start_appending(&self->output, error) &&
           answer_batch(self->group, engine, &self->lines, &self->output, error);
}

/* Rank 0 reads the requests, and tells the other ranks how many sequences to reserve memory for.
 * run_job then loads the model on all ranks; on rank 0, it calls `prepare` before that and `lead`
 * after it. */
bool run_generate(ls_group *group, const options *given, ls_error *error) {
    generate_state self = {.group = group, .given = given};
    bool ok = ls_group_self(group)->rank > 0 || read_requests(&self, error);
    if (ls_group_all_ok(group, ok, error)) {
        ls_settings settings = given->settings;
        settings.most_sequences = count_sequences(&self);
        ls_group_broadcast(group, &settings.most_sequences, sizeof settings.most_sequences);
        job work = {.prepare = prepare_requests,
                    .lead = given->input ? answer_input_file : stream_prompt,
                    .context = &self,
                    .weights_digest = self.output.resumable ? &self.output.job.weights : NULL};
        ok = run_job(group, &settings, work, error);
    }
    ls_error ignored; /* an earlier error is the one to report */
    ok = close_answers(&self.output, ok ? error : &ignored) && ok;
    free_request(&self.prompt);
    free_line_reader(&self.lines);
    free_reader(&self.reader);
    free_input(&self.file);
    json_decref(self.body);
    return ok;
}
