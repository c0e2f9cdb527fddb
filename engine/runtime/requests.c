/* A request on the rank that schedules it, from its submission to its last event: stop tokens, top
 * logprobs and beams.
 *
 * A group is the scheduler's record of a request, with a sequence for each of its `n` choices or
 * its beams. An event reports one token of one choice to the request's on_event callback. Its state
 * is LS_RUNNING if more follow, LS_STOPPED at a stop token or stop string, and LS_AT_LENGTH at
 * max_tokens. LS_BROKEN ends a request whose logits were not finite, or whose constraints allow no
 * token. The device then samples LS_NO_TOKEN. A group's `owner` is its ls_request_state. */
#include "engine/runtime/requests.h"

#include <math.h>
#include <openssl/sha.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/runtime/engine.h"

static int compare_tokens(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

/* Returns the request's stop tokens and, `with_eos`, the model's EOS tokens, sorted for binary
 * search. The caller frees them. */
static int32_t *list_stop_tokens(const ls_config *config, const ls_request *request, bool with_eos,
                                 int *count) {
    int32_t *tokens = ls_alloc(request->stop_token_count + config->eos_count, sizeof *tokens);
    *count = 0;
    for (int i = 0; i < request->stop_token_count; i++)
        tokens[(*count)++] = request->stop_tokens[i];
    for (int i = 0; with_eos && i < config->eos_count; i++)
        tokens[(*count)++] = config->eos_tokens[i];
    qsort(tokens, *count, sizeof *tokens, compare_tokens);
    return tokens;
}

/* Sets up the masks for the request's grammar, bad_words and min_tokens. Even with ignore_eos, an
 * EOS token is allowed only where the output may end. */
static void constrain(ls_engine *engine, ls_sequence_group *group, const ls_request *request) {
    ls_request_state *state = group->owner;
    int count = 0;
    int32_t *end_tokens = list_stop_tokens(&engine->config, request, /* with_eos */ true, &count);
    state->constraints =
        ls_constraints_create(request, end_tokens, count, engine->config.vocabulary);
    free(end_tokens);
    state->mask_debts = ls_alloc(group->sequence_count, sizeof *state->mask_debts);
    for (int i = 0; i < group->sequence_count; i++)
        group->sequences[i].constrained = ls_constraints_read_tokens(state->constraints);
    engine->constrained_requests++;
}

/* Whether the token is among the checkpoint's suppress_tokens, which are never generated. */
static bool is_suppressed(const ls_config *config, int32_t token) {
    return config->is_suppressed && config->is_suppressed[token];
}

/* Returns the request's logit biases, with -infinity for each token that the checkpoint suppresses.
 * The caller frees them. */
static ls_bias *merge_biases(const ls_config *config, const ls_request *request, int *count) {
    ls_bias *biases = ls_alloc(config->suppressed_count + request->bias_count, sizeof *biases);
    *count = 0;
    for (int i = 0; i < config->suppressed_count; i++)
        biases[(*count)++] = (ls_bias){.token = config->suppressed_tokens[i], .bias = -INFINITY};
    for (int i = 0; i < request->bias_count; i++)
        if (!is_suppressed(config, request->biases[i].token))
            biases[(*count)++] = request->biases[i];
    return biases;
}

/* Returns the tenant's namespace in the prefix cache. The hash is cryptographic, so that nobody can
 * find a name that collides with another tenant's. */
static ls_namespace tenant_namespace(const char *tenant) {
    unsigned char digest[SHA256_DIGEST_LENGTH] = {0};
    if (tenant)
        SHA256((const unsigned char *)tenant, strlen(tenant), digest);
    ls_namespace name_space;
    memcpy(&name_space, digest, sizeof name_space);
    return name_space;
}

void ls_add_request(ls_engine *engine, const ls_request *request, ls_event_stream events) {
    ls_request_state *state = ls_alloc(1, sizeof *state);
    *state = (ls_request_state){.max_tokens = request->max_tokens, .events = events};
    state->stop_tokens =
        list_stop_tokens(&engine->config, request, !request->ignore_eos, &state->stop_token_count);
    if (request->beam_width > 1)
        state->beams =
            ls_beams_create(request->beam_width, request->length_penalty, request->max_tokens,
                            state->stop_tokens, state->stop_token_count);
    /* Beam search needs `beam_width` continuations even if the likeliest are all stop tokens or
     * suppressed. */
    int top_logit_count = request->top_logprobs;
    if (state->beams)
        top_logit_count =
            request->beam_width + state->stop_token_count + engine->config.suppressed_count;
    ls_request with_merged_biases = *request;
    ls_bias *biases = merge_biases(&engine->config, request, &with_merged_biases.bias_count);
    with_merged_biases.biases = biases;
    ls_sequence_group *group =
        ls_scheduler_add(engine->scheduler, &with_merged_biases, tenant_namespace(request->tenant),
                         top_logit_count, state);
    free(biases);
    if (ls_has_constraints(request))
        constrain(engine, group, request);
    engine->request_count++;
}

static void end_request(ls_engine *engine, ls_sequence_group *group) {
    ls_request_state *state = group->owner;
    ls_event_stream_free(&state->events);
    ls_beams_destroy(state->beams);
    engine->constrained_requests -= state->constraints != NULL;
    ls_constraints_destroy(state->constraints);
    free(state->mask_debts);
    free(state->stop_tokens);
    free(state);
    ls_scheduler_remove(engine->scheduler, group);
    engine->request_count--;
}

void ls_drop_requests(ls_engine *engine) {
    for (ls_sequence_group *group; (group = ls_scheduler_oldest_group(engine->scheduler));)
        end_request(engine, group);
}

void ls_drop_cancelled(ls_engine *engine) {
    if (!engine->has_cancelled)
        return;
    for (ls_sequence_group *group = ls_scheduler_oldest_group(engine->scheduler), *next; group;
         group = next) {
        next = TAILQ_NEXT(group, link);
        if (((ls_request_state *)group->owner)->events.cancelled)
            end_request(engine, group);
    }
    engine->has_cancelled = false;
}

void ls_cancel_requests(ls_engine *engine, const void *context) {
    for (ls_sequence_group *group = ls_scheduler_oldest_group(engine->scheduler); group;
         group = TAILQ_NEXT(group, link)) {
        ls_request_state *state = group->owner;
        if (state->events.context == context) {
            state->events.cancelled = true;
            engine->has_cancelled = true;
        }
    }
    /* When called from on_event, the step that is being committed still refers to these requests.
     * They are freed after it. */
    if (engine->is_delivering)
        return;
    ls_drop_cancelled(engine);
    ls_sleep_if_idle(engine);
}

void ls_finish_choice(ls_engine *engine, const void *context, int choice) {
    ls_sequence_group *group = ls_scheduler_oldest_group(engine->scheduler);
    while (group && ((ls_request_state *)group->owner)->events.context != context)
        group = TAILQ_NEXT(group, link);
    if (!group || group->sequences[choice].status == LS_SEQUENCE_FINISHED)
        return;
    ls_scheduler_finish(engine->scheduler, &group->sequences[choice]);
    if (--((ls_request_state *)group->owner)->events.unfinished_choices == 0)
        end_request(engine, group);
    ls_sleep_if_idle(engine);
}

/* Merges the top logits of all vocabulary shards into the `wanted` highest, by insertion sort, and
 * returns how many there are. Each rank has one shard, whose list ends early at LS_NO_TOKEN. Logits
 * are compared, because logprobs may tie by rounding, and the shards would then decide the order.
 * `top` must have room for `wanted` + 1. */
static int merge_top_logits(const ls_engine *engine, const ls_sample_result *result, int wanted,
                            ls_top_logit *top) {
    int count = 0;
    for (int rank = 0; rank < engine->summary.ranks; rank++) {
        const ls_top_logit *shard_top = result->top_logits + rank * result->shard_stride;
        for (int i = 0; i < wanted && shard_top[i].token != LS_NO_TOKEN; i++) {
            int place = count;
            for (; place > 0 && shard_top[i].logit > top[place - 1].logit; place--)
                top[place] = top[place - 1];
            top[place] = shard_top[i];
            count += count < wanted;
        }
    }
    return count;
}

/* Lists the `wanted` highest logprobs, and returns how many there are. */
static int list_top_logprobs(const ls_engine *engine, const ls_sample_result *result, int wanted,
                             ls_candidate *top) {
    ls_top_logit logits[LS_MAX_TOP_LOGITS + 1];
    int count = merge_top_logits(engine, result, wanted, logits);
    /* A logprob differs from the sampled token's as its logit does. With this order of operations,
     * the sampled token's logprob is exactly its event's. */
    for (int i = 0; i < count; i++)
        top[i] = (ls_candidate){.token = logits[i].token,
                                .logprob = result->sampled.logprob +
                                           (logits[i].logit - result->sampled.logit)};
    return count;
}

/* Emits the event, with what the scheduler knows about its request. Returns whether its
 * choice is still running. */
static bool emit(const ls_sequence_group *group, ls_event event) {
    ls_request_state *state = group->owner;
    event.cached_tokens = group->cached_tokens;
    event.running_s = (float)(ls_seconds() - group->admitted_s);
    return ls_emit_event(&state->events, event) == LS_RUNNING;
}

/* Emits a generated token, and ends its sequence at a stop or at max_tokens. A request with
 * max_tokens 0 wants only prompt logprobs, so its one sampled token is hidden. */
static void deliver_token(ls_engine *engine, ls_sequence *sequence, ls_event event) {
    ls_sequence_group *group = sequence->group;
    const ls_request_state *state = group->owner;
    event.token = state->max_tokens > 0 ? event.token : LS_NO_TOKEN;
    bool is_stop_token = bsearch(&event.token, state->stop_tokens, state->stop_token_count,
                                 sizeof(int32_t), compare_tokens);
    if (is_stop_token)
        event.state = LS_STOPPED;
    else
        event.state = sequence->token_count == group->max_length ? LS_AT_LENGTH : LS_RUNNING;
    if (!emit(group, event))
        ls_scheduler_finish(engine->scheduler, sequence);
}

/* Ends a choice in which the mask allowed no token. Unless its grammar is complete, that breaks the
 * request. */
static void deliver_dead_end(ls_engine *engine, ls_sequence *sequence, ls_event event) {
    const ls_request_state *state = sequence->group->owner;
    ls_choice_output output = ls_output_of(sequence);
    output.token_count--; /* the LS_NO_TOKEN that has just been committed */
    event.constraint_error = ls_constraints_explain_dead_end(state->constraints, output);
    event.state = event.constraint_error ? LS_BROKEN : LS_STOPPED;
    emit(sequence->group, event);
    ls_scheduler_finish(engine->scheduler, sequence);
}

/* Emits all tokens of a finished search's best beams, one choice after another. */
static void emit_beams(const ls_sequence_group *group) {
    const ls_request_state *state = group->owner;
    for (int choice = 0; choice < state->events.choices; choice++) {
        int count = 0;
        ls_beam_token *tokens = ls_beams_result(state->beams, choice, &count);
        for (int i = 0; i < count; i++) {
            ls_state final_state = tokens[i].is_stop_token ? LS_STOPPED : LS_AT_LENGTH;
            emit(group, (ls_event){.choice = choice,
                                   .token = tokens[i].token,
                                   .logprob = tokens[i].logprob,
                                   .score = tokens[i].score,
                                   .state = i + 1 < count ? LS_RUNNING : final_state});
        }
        free(tokens);
    }
}

/* Removes the suppressed tokens from `count` top logits, and ends the list with LS_NO_TOKEN, for
 * which it must have room. */
static void drop_suppressed(const ls_config *config, ls_top_logit *top_logits, int count) {
    ls_top_logit *allowed = top_logits;
    for (int i = 0; i < count; i++)
        if (!is_suppressed(config, top_logits[i].token))
            *allowed++ = top_logits[i];
    *allowed = (ls_top_logit){.token = LS_NO_TOKEN};
}

/* Offers one beam's top tokens to its search. Once all beams have reported, the search either forks
 * the surviving beams or ends and emits its results. */
static void deliver_beam(ls_engine *engine, ls_sequence *beam, const ls_sample_result *result) {
    ls_sequence_group *group = beam->group;
    ls_beams *beams = ((ls_request_state *)group->owner)->beams;
    /* A beam with no generated tokens means that the search is at its start. */
    if (beam->token_count == group->prompt_length)
        ls_beams_restart(beams);
    ls_top_logit top[LS_MAX_TOP_LOGITS + 1];
    int count = merge_top_logits(engine, result, group->top_logit_count, top);
    drop_suppressed(&engine->config, top, count);
    /* Any token's logit minus its logprob is the log-sum-exp of the whole vocabulary. */
    ls_beams_offer(beams, (int)(beam - group->sequences), top,
                   result->sampled.logit - result->sampled.logprob);
    if (!ls_beams_end_offer(beams))
        return;
    int parents[LS_MAX_BEAMS];
    int32_t tokens[LS_MAX_BEAMS];
    if (ls_beams_advance(beams, parents, tokens))
        ls_scheduler_fork_beams(engine->scheduler, group, parents, tokens);
    else
        emit_beams(group);
}

void ls_deliver(ls_engine *engine, ls_sample_owner owner, const ls_sample_result *result) {
    ls_sequence_group *group = owner.sequence->group;
    const ls_request_state *state = group->owner;
    ls_candidate top[LS_MAX_TOP_LOGPROBS];
    ls_event event = {.choice = owner.is_prompt_logprob ? 0 : ls_output_of(owner.sequence).choice,
                      .of_prompt = owner.is_prompt_logprob,
                      .token = result->sampled.token,
                      .logprob = result->sampled.logprob,
                      .top = top,
                      .accepted_drafts = owner.sequence->accepted_drafts,
                      .rejected_drafts = owner.sequence->rejected_drafts};
    if (event.token != LS_NO_TOKEN && !state->beams &&
        (owner.is_prompt_logprob || group->sampling.wants_top_logits))
        event.top_count = list_top_logprobs(engine, result, group->top_logit_count, top);
    if (result->sampled.nothing_allowed && state->constraints)
        deliver_dead_end(engine, owner.sequence, event);
    else if (event.token == LS_NO_TOKEN)
        emit(group, (ls_event){.token = LS_NO_TOKEN, .state = LS_BROKEN});
    else if (owner.is_prompt_logprob)
        emit(group, event);
    else if (state->beams)
        deliver_beam(engine, owner.sequence, result);
    else
        deliver_token(engine, owner.sequence, event);
    if (state->events.unfinished_choices == 0)
        end_request(engine, group);
}
