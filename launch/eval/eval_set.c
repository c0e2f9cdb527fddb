#include "launch/eval/eval_set.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "launch/api/outcome.h"
#include "launch/cli/display.h"
#include "launch/job.h"
#include "text/tokenizer/tokens.h"

void add_question(exam *self, question added) {
    self->questions = ls_reserve(self->questions, &self->capacity, self->count + 1, sizeof added);
    self->questions[self->count++] = added;
    self->context = LS_MAX(self->context, (int)added.count + added.max_tokens);
    self->scored += added.scored;
}

void free_exam(exam *self) {
    for (size_t i = 0; i < self->count; i++) {
        free(self->questions[i].answer.ids);
        free(self->questions[i].text.text);
    }
    free(self->questions);
    json_decref(self->parts);
    free(self->tokens.ids);
    free(self->logprobs);
    free(self->favourites);
}

bool same_questions(const exam *a, const exam *b) {
    return a->count == b->count && a->tokens.count == b->tokens.count &&
           memcmp(a->tokens.ids, b->tokens.ids, a->tokens.count * sizeof(int32_t)) == 0;
}

typedef struct sitting sitting;

/* A question on its way through the engine.
 *
 * Agreement is teacher-forced: at each token of the baseline's answer, does this model prefer that
 * token too, given the baseline's tokens before it? Scoring that answer as a prompt would compute
 * the whole question again. So the model generates, and wherever it strays it starts again behind
 * the baseline's token, which the prefix cache makes cheap. */
typedef struct {
    sitting *room;
    question *asked;        /* NULL while the seat is free */
    const ls_tokens *guide; /* the baseline's answer, or NULL */
    size_t scores_end;      /* among the exam's */
    size_t position; /* of the next token, in the prompt if it is scored, else in the guide */
    bool running, answered, strayed;
} seat;

struct sitting {
    exam *paper;
    const exam *baseline;
    ls_engine *engine;
    size_t begun, finished; /* questions */
    size_t scores_end;      /* of those begun */
    size_t done_tokens, all_tokens;
    ls_tokens prompt; /* scratch */
    bool broken;
};

static void take_score(seat *self, const ls_event *event) {
    exam *paper = self->room->paper;
    const exam *baseline = self->room->baseline;
    size_t to_end = self->asked->count - ++self->position;
    self->room->done_tokens++;
    if (to_end > self->asked->scored)
        return;
    size_t index = self->scores_end - to_end;
    paper->logprobs[index] = event->logprob;
    paper->favourites[index] = event->top->token;
    paper->compared += baseline != NULL;
    paper->agreed += baseline && baseline->favourites[index] == event->top->token;
}

static void take_token(seat *self, const ls_event *event) {
    if (!self->answered) {
        ls_tokens_push(&self->asked->answer, event->token);
        ls_append(&self->asked->text, (ls_span){event->text, event->text_bytes});
        self->asked->cut = event->state == LS_AT_LENGTH;
    }
    if (self->guide && !self->strayed && self->position < self->guide->count) {
        self->strayed = event->token != self->guide->ids[self->position++];
        self->room->paper->compared++;
        self->room->paper->agreed += !self->strayed;
    }
    if (self->answered && self->strayed) {
        ls_engine_cancel(self->room->engine, self);
        self->running = false;
    }
}

static void on_event(void *context, const ls_event *event) {
    seat *self = context;
    if (event->state == LS_BROKEN)
        self->room->broken = true;
    else if (event->of_prompt)
        take_score(self, event);
    else if (self->asked->max_tokens > 0)
        take_token(self, event);
    if (event->last) {
        self->running = false;
        self->answered = true;
    }
}

static bool submit(seat *self, ls_error *error) {
    const exam *paper = self->room->paper;
    const question *asked = self->asked;
    ls_tokens *prompt = &self->room->prompt;
    prompt->count = 0;
    for (size_t i = 0; i < asked->count; i++)
        ls_tokens_push(
            prompt, paper->tokens.ids[i == 0 && paper->repeats_first_token ? 0 : asked->start + i]);
    ls_request request = {.max_tokens = asked->max_tokens, .on_event = on_event, .context = self};
    if (asked->scored > 0) {
        request.prompt_logprobs = true;
        request.top_logprobs = 1;
    } else if (self->answered) {
        for (size_t i = 0; i < self->position; i++)
            ls_tokens_push(prompt, self->guide->ids[i]);
        request.max_tokens = (int)(self->guide->count - self->position);
        request.ignore_eos = true;
    } else {
        request.tokenizer = paper->tokenizer;
        request.stops = &asked->stop;
        request.stop_count = asked->stop != NULL;
    }
    request.prompt = prompt->ids;
    request.prompt_tokens = prompt->count;
    self->running = true;
    self->strayed = false;
    return ls_engine_submit(self->room->engine, &request, error);
}

/* Has an idle seat go on with its question, or with the next that has not begun. */
static bool occupy(seat *self, sitting *room, ls_error *error) {
    if (self->asked && self->guide && self->position < self->guide->count)
        return submit(self, error);
    if (self->asked) {
        room->finished++;
        room->done_tokens += self->asked->scored > 0 ? 1 : self->asked->count;
    }
    *self = (seat){.room = room};
    if (room->begun == room->paper->count)
        return true;
    self->asked = &room->paper->questions[room->begun];
    if (room->baseline && self->asked->max_tokens > 0)
        self->guide = &room->baseline->questions[room->begun].answer;
    self->scores_end = room->scores_end += self->asked->scored;
    room->begun++;
    return submit(self, error);
}

bool sit_exam(exam *self, const exam *baseline, const ls_group *group, ls_engine *engine,
              ls_error *error) {
    self->logprobs = ls_alloc(self->scored, sizeof *self->logprobs);
    self->favourites = ls_alloc(self->scored, sizeof *self->favourites);
    sitting room = {.paper = self, .baseline = baseline, .engine = engine};
    for (size_t i = 0; i < self->count; i++)
        room.all_tokens += self->questions[i].count;
    int seat_count = ls_engine_summary(engine)->max_batch;
    seat *seats = ls_alloc(seat_count, sizeof *seats);
    bool ok = true;
    while (ok && room.finished < self->count) {
        if (ls_engine_requests(engine) > 0)
            step_or_abort(group, engine);
        ok = !room.broken || ls_fail(error, BROKEN_MESSAGE);
        for (int i = 0; ok && i < seat_count && !ls_engine_queue_is_full(engine); i++)
            ok = seats[i].running || occupy(&seats[i], &room, error);
        show_bar("Testing", (double)room.done_tokens / (double)room.all_tokens,
                 room.finished == self->count, "%zu of %zu prompts", room.finished, self->count);
    }
    for (int i = 0; i < seat_count; i++)
        ls_engine_cancel(engine, &seats[i]);
    free(seats);
    free(room.prompt.ids);
    return ok;
}
