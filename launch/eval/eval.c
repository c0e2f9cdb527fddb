/* `eval`: sets a task for a model, and for each model or setting that it is compared with. A group
 * has one engine at a time, so the sides run one after the other. */
#include <stdlib.h>

#include "base/numbers.h"
#include "launch/api/outcome.h"
#include "launch/api/reader.h"
#include "launch/cli/display.h"
#include "launch/cli/input.h"
#include "launch/cli/output.h"
#include "launch/commands.h"
#include "launch/eval/arguments.h"
#include "launch/eval/table.h"
#include "launch/eval/tasks.h"
#include "launch/job.h"
#include "launch/results/results.h"
#include "parallel/group/group.h"

static const task *const tasks[EVAL_TASKS] = {&perplexity_task, &retrieval_task,
                                              &instructions_task};

typedef struct {
    ls_settings settings;
    char *folder;
    request_reader reader;
    syllabus source;
    exam paper;
} side;

typedef struct {
    ls_group *group;
    const options *given;
    ls_buffer text;
    side sides[1 + MAX_TEXTS];
    int count, max_context;
    json_t *rows; /* of the sides that have run */
} evaluation;

static bool leads(const evaluation *self) {
    return ls_group_self(self->group)->rank == 0;
}

/* Without its weights, so that a mistake in the last side shows before the first has run. */
static bool survey(evaluation *self, side *each, ls_error *error) {
    ls_engine *engine = ls_engine_create(self->group, &each->settings, error);
    if (!engine)
        return false;
    const ls_summary *summary = ls_engine_summary(engine);
    each->reader.folder = each->folder = ls_format("%s", summary->folder);
    self->max_context = LS_MIN(self->max_context, summary->max_context);
    ls_engine_destroy(engine);
    return true;
}

static bool set_exam(const evaluation *self, side *each, ls_error *error) {
    const eval_options *given = &self->given->eval;
    syllabus *source = &each->source;
    *source = (syllabus){given, json_integer_value(json_object_get(self->given->defaults, "seed")),
                         ls_contents(&self->text), self->max_context,
                         .tokenizer = need_tokenizer(&each->reader, error)};
    each->paper = (exam){source->tokenizer, .parts = json_array()};
    if (!source->tokenizer)
        return false;
    /* A template that is there but broken must not pass for a base model. */
    if (given->task != PERPLEXITY && !given->no_chat && ls_chat_exists(each->folder) &&
        !(source->chat = need_chat(&each->reader, error)))
        return ls_fail(error, "%s; --no-chat does without the template", error->message);
    return tasks[given->task]->set(source, &each->paper, error);
}

static bool run_side(void *context, ls_engine *engine, ls_error *error) {
    evaluation *self = context;
    const options *given = self->given;
    const side *first = self->sides;
    side *own = &self->sides[json_array_size(self->rows)];
    exam *paper = &own->paper;
    const exam *baseline =
        own > first && same_questions(paper, &first->paper) ? &first->paper : NULL;
    if (!sit_exam(paper, baseline, self->group, engine, error))
        return false;

    const ls_summary *summary = ls_engine_summary(engine);
    json_t *row = json_pack("{s:i, s:s, s:i, s:i, s:i}", "format", RESULTS_FORMAT, "eval",
                            eval_task_names[given->eval.task], "side", (int)(own - first), "ranks",
                            summary->ranks, "context", paper->context);
    tasks[given->eval.task]->mark(&own->source, paper, baseline, row);
    put_figure(row, "top_token_agreement", (double)paper->agreed / (double)paper->compared);
    json_object_set_new(row, "compared_tokens", json_integer((json_int_t)paper->compared));
    json_object_set_new(
        row, "baseline",
        own > first ? json_pack("{s:o, s:s}", "model", string_of(ls_span_of(first->settings.model)),
                                "kv_dtype", cache_type_names[first->settings.kv_type])
                    : json_null());
    json_object_update_new(row, describe_model(&own->settings, engine, paper->context));
    json_object_update_new(row, describe_machine(summary));
    json_array_append_new(self->rows, row);
    if (given->json)
        write_json_line(stdout, json_incref(row));
    return flush_output(stdout, error);
}

static bool prepare(evaluation *self, ls_error *error) {
    const eval_options *given = &self->given->eval;
    bool ok = ls_group_matches(self->group, self->count) ||
              ls_fail(error, "its --versus options are not rank 0's; start all ranks alike");
    if (ok && leads(self) && given->text)
        ok = read_text(given->text, given->max_text_bytes, &self->text, error);
    for (int i = 0; ok && i < self->count; i++)
        ok = side_settings(self->given, i, &self->sides[i].settings, error);
    ok = ls_group_agree(self->group, ok, error);
    for (int i = 0; ok && i < self->count; i++)
        ok = survey(self, &self->sides[i], error);
    if (!ok)
        return false;
    for (int i = 0; ok && leads(self) && i < self->count; i++)
        ok = set_exam(self, &self->sides[i], error);
    return ls_group_agree(self->group, ok, error);
}

bool run_eval(ls_group *group, const options *given, ls_error *error) {
    evaluation self = {group, given, .count = 1 + given->eval.versus.count,
                       .max_context = INT32_MAX, .rows = json_array()};
    bool ok = prepare(&self, error);
    for (side *each = self.sides; ok && each < self.sides + self.count; each++) {
        /* Scored prompts are always computed, so their pages would only fill the cache. */
        each->settings.no_prefix_cache |= given->eval.task == PERPLEXITY;
        ok = run_job(group, &each->settings, (job){.lead = run_side, .context = &self}, error);
        ok = ls_group_agree(group, ok, error);
    }
    if (json_array_size(self.rows) > 0) {
        hide_bar();
        print_comparison(given->json ? stderr : stdout, self.rows);
    }
    for (side *each = self.sides; each < self.sides + self.count; each++) {
        free_exam(&each->paper);
        free_reader(&each->reader);
        free(each->folder);
        free((char *)each->settings.model);
    }
    free(self.text.text);
    json_decref(self.rows);
    return ok;
}
