/* A request from its submission to its last event. */
#include <openssl/sha.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/runtime/engine.h"
#include "engine/schedule/beams.h"
#include "text/output/detokenizer.h"

enum { DEFAULT_MAX_QUEUE = 1024 };

typedef struct {
    int32_t *stop_tokens; /* sorted, with the model's end tokens unless those are ignored */
    int stop_token_count;
    int max_tokens;
    int choices, choices_left;
    ls_stream **streams; /* [choice], or NULL */
    ls_beams *beams;     /* or NULL */
    void (*on_event)(void *context, const ls_event *event);
    void *context;
    bool cancelled;
} delivery;

static int compare_tokens(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static void set_stop_tokens(delivery *to, const ls_config *config, const ls_request *request) {
    int own = request->stop_token_count, ends = request->ignore_eos ? 0 : config->eos_count;
    to->stop_tokens = ls_alloc(own + ends, sizeof(int32_t));
    for (int i = 0; i < own + ends; i++)
        to->stop_tokens[i] = i < own ? request->stop_tokens[i] : config->eos_tokens[i - own];
    to->stop_token_count = own + ends;
    qsort(to->stop_tokens, to->stop_token_count, sizeof(int32_t), compare_tokens);
}

/* A hash in which nobody can find two tenants that agree. */
static ls_namespace name_space_of(const char *tenant) {
    unsigned char digest[SHA256_DIGEST_LENGTH] = {0};
    if (tenant)
        SHA256((const unsigned char *)tenant, strlen(tenant), digest);
    ls_namespace name_space;
    memcpy(&name_space, digest, sizeof name_space);

    return name_space;
}

bool ls_engine_queue_is_full(const ls_engine *engine) {
    int limit = engine->settings.max_queue ? engine->settings.max_queue : DEFAULT_MAX_QUEUE;
    return ls_engine_counters(engine).waiting >= limit;
}

bool ls_engine_submit(ls_engine *engine, const ls_request *request, ls_error *error) {
    if (!ls_may_lead(engine, __func__, error) || !ls_engine_check(engine, request, error))
        return false;
    if (!request->on_event)
        return ls_fail(error, "the request needs an on_event");
    if (ls_engine_queue_is_full(engine))
        return ls_fail(error, "the queue is full with %d waiting; try again later",
                       ls_engine_counters(engine).waiting);
    delivery *to = ls_alloc(1, sizeof *to);
    *to = (delivery){.max_tokens = request->max_tokens,
                     .choices = LS_MAX(request->choices, 1),
                     .choices_left = LS_MAX(request->choices, 1),
                     .on_event = request->on_event,
                     .context = request->context};
    set_stop_tokens(to, &engine->config, request);
    if (request->tokenizer)
        to->streams = ls_alloc(to->choices, sizeof(ls_stream *));
    for (int i = 0; to->streams && i < to->choices; i++)
        to->streams[i] = ls_stream_create(request->tokenizer, request->stops, request->stop_count);
    if (request->beam_width > 1)
        to->beams = ls_beams_create(request->beam_width, request->length_penalty,
                                    request->max_tokens, to->stop_tokens, to->stop_token_count);
    ls_scheduler_add(engine->scheduler, request, name_space_of(request->tenant),
                     to->beams ? request->beam_width + to->stop_token_count : request->top_logprobs,
                     to);
    engine->requests++;
    return true;
}

int ls_engine_requests(const ls_engine *engine) {
    return engine->requests;
}

ls_counters ls_engine_counters(const ls_engine *engine) {
    return engine->scheduler ? ls_scheduler_counters(engine->scheduler) : (ls_counters){0};
}

static void end_request(ls_engine *engine, ls_job *job) {
    delivery *to = job->owner;
    for (int i = 0; to->streams && i < to->choices; i++)
        ls_stream_destroy(to->streams[i]);
    ls_beams_destroy(to->beams);
    free((void *)to->streams);
    free(to->stop_tokens);
    free(to);
    ls_scheduler_remove(engine->scheduler, job);
    engine->requests--;
}

void ls_drop_requests(ls_engine *engine) {
    for (ls_job *job; (job = ls_scheduler_oldest(engine->scheduler));)
        end_request(engine, job);
}

void ls_drop_cancelled(ls_engine *engine) {
    if (!engine->has_cancelled)
        return;
    for (ls_job *job = ls_scheduler_oldest(engine->scheduler), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (((delivery *)job->owner)->cancelled)
            end_request(engine, job);
    }
    engine->has_cancelled = false;
}

void ls_engine_cancel(ls_engine *engine, const void *context) {
    if (!engine->scheduler)
        return;
    for (ls_job *job = ls_scheduler_oldest(engine->scheduler); job; job = TAILQ_NEXT(job, link)) {
        delivery *to = job->owner;
        if (to->context == context)
            to->cancelled = engine->has_cancelled = true;
    }
    /* From on_event, the step that is being committed still needs them. */
    if (engine->stage == LS_DELIVERING)
        return;
    ls_drop_cancelled(engine);
    ls_rest_if_idle(engine);
}

/* Merges the shards' shortlists, and returns how many candidates that gives. */
static int find_top(const ls_engine *engine, const ls_result *result, int wanted,
                    ls_candidate *top) {
    int count = 0;
    for (int rank = 0; rank < engine->summary.ranks; rank++) {
        const ls_top_logit *list = result->select_top_logits + rank * result->shard_stride;
        for (int i = 0; i < wanted && list[i].token != LS_NO_TOKEN; i++) {
            /* In this order, the chosen token gets the same bits here as in its event. */
            float logprob = result->choice.logprob + (list[i].logit - result->choice.logit);
            int place = count;
            for (; place > 0 && logprob > top[place - 1].logprob; place--)
                top[place] = top[place - 1];
            top[place] = (ls_candidate){list[i].token, logprob};
            count += count < wanted;
        }
    }
    return count;
}

/* Adds the token's text to the event. A stop token has none of its own. The last event also gets
 * what the stream held back; the result is then memory to free. */
static char *add_text(ls_stream *stream, ls_event *event) {
    ls_piece piece = {"", 0, false};
    if (event->state != LS_STOPPED)
        piece = ls_stream_push(stream, event->token);
    char *joined = NULL;
    if (event->state != LS_RUNNING && !piece.stopped) {
        joined = ls_copy(piece.text, piece.bytes, 1);
        ls_piece rest = ls_stream_finish(stream);
        joined = ls_resize(joined, piece.bytes + rest.bytes, 1);
        if (rest.bytes > 0)
            memcpy(joined + piece.bytes, rest.text, rest.bytes);
        piece = (ls_piece){joined, piece.bytes + rest.bytes, rest.stopped};
    }
    event->text = piece.text;
    event->text_bytes = piece.bytes;
    event->state = piece.stopped ? LS_STOPPED : event->state;
    return joined;
}

/* Returns whether the event's choice goes on. */
static bool emit(const ls_job *job, ls_event event) {
    delivery *to = job->owner;
    event.text = "";
    bool has_text = to->streams && !event.of_prompt && event.token != LS_NO_TOKEN;
    char *joined = has_text ? add_text(to->streams[event.choice], &event) : NULL;
    to->choices_left -= event.state == LS_BROKEN ? to->choices_left : event.state != LS_RUNNING;
    event.last = to->choices_left == 0;
    event.cached_tokens = job->cached_tokens;
    if (!to->cancelled)
        to->on_event(to->context, &event);
    free(joined);
    return event.state == LS_RUNNING;
}

static void deliver_sample(ls_engine *engine, ls_sequence *sample, ls_event event) {
    ls_job *job = sample->job;
    const delivery *to = job->owner;
    event.choice = (int)(sample - job->sequences);
    event.token = to->max_tokens > 0 ? event.token : LS_NO_TOKEN;
    bool stops = bsearch(&event.token, to->stop_tokens, to->stop_token_count, sizeof(int32_t),
                         compare_tokens);
    event.state = stops ? LS_STOPPED : sample->count == job->max_count ? LS_AT_LENGTH : LS_RUNNING;
    if (!emit(job, event))
        ls_scheduler_end(engine->scheduler, sample);
}

static void emit_beams(const ls_job *job) {
    const delivery *to = job->owner;
    for (int choice = 0; choice < to->choices; choice++) {
        int count = 0;
        ls_twig *twigs = ls_beams_result(to->beams, choice, &count);
        for (int i = 0; i < count; i++) {
            ls_state end = twigs[i].stops ? LS_STOPPED : LS_AT_LENGTH;
            emit(job, (ls_event){.choice = choice,
                                 .token = twigs[i].token,
                                 .logprob = twigs[i].logprob,
                                 .score = twigs[i].score,
                                 .state = i + 1 < count ? LS_RUNNING : end});
        }
        free(twigs);
    }
}

static void deliver_beam(ls_engine *engine, ls_sequence *beam, const ls_result *result) {
    ls_job *job = beam->job;
    ls_beams *beams = ((delivery *)job->owner)->beams;
    if (beam->count == job->prompt_count)
        ls_beams_restart(beams);
    for (int rank = 0; rank < engine->summary.ranks; rank++)
        ls_beams_offer(beams, (int)(beam - job->sequences),
                       result->select_top_logits + rank * result->shard_stride,
                       result->choice.logit - result->choice.logprob);
    if (!ls_beams_count_in(beams))
        return;
    int parents[LS_MAX_BEAMS];
    int32_t tokens[LS_MAX_BEAMS];
    if (ls_beams_advance(beams, parents, tokens))
        ls_scheduler_branch(engine->scheduler, job, parents, tokens);
    else
        emit_beams(job);
}

void ls_deliver(ls_engine *engine, ls_sample_owner owner, const ls_result *result) {
    ls_job *job = owner.sequence->job;
    const delivery *to = job->owner;
    ls_candidate top[LS_MAX_TOP_LOGPROBS + 1]; /* the last is for one that drops out */
    ls_event event = {.of_prompt = owner.scores_prompt,
                      .token = result->choice.token,
                      .logprob = result->choice.logprob,
                      .top = top};
    if (!to->beams && (owner.scores_prompt || job->sample.wants_top_logits))
        event.top_count = find_top(engine, result, job->top_count, top);
    if (event.token == LS_NO_TOKEN)
        emit(job, (ls_event){.token = LS_NO_TOKEN, .state = LS_BROKEN});
    else if (owner.scores_prompt)
        emit(job, event);
    else if (to->beams)
        deliver_beam(engine, owner.sequence, result);
    else
        deliver_sample(engine, owner.sequence, event);
    if (to->choices_left == 0)
        end_request(engine, job);
}
