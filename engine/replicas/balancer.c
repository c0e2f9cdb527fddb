/* A replica's busyness is its number of unfinished sequences, plus one for every
 * TOKENS_PER_SEQUENCE prompt tokens that wait for their prefill. Cached tokens that a request would
 * lose by moving are weighed at the same rate. A slot is a place for one sequence in the batch. */
#include "engine/replicas/balancer.h"

#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "base/numbers.h"
#include "engine/replicas/prefix_index.h"

enum {
    TOKENS_PER_SEQUENCE = 512, /* a prefill of this many weighs as much as one more sequence */
    CONVERSATION_SLACK = 4,    /* see is_worth_moving */
    STEAL_CANDIDATES = 32,     /* how far into a queue a replica looks for a request to steal */
};

typedef struct {
    TAILQ_HEAD(assignment_queue, ls_assignment) queue;
    ls_replica_load queued, dispatched;
    ls_replica_status status;
    ls_prefix_index *prefixes;
    int64_t last_routed; /* the number of the last request that was routed here */
} replica_state;

struct ls_balancer {
    ls_balancer_settings settings;
    int64_t routed;
    replica_state replicas[];
};

ls_balancer *ls_balancer_create(const ls_balancer_settings *settings) {
    ls_balancer *self = ls_alloc(1, sizeof *self + settings->replicas * sizeof(replica_state));
    self->settings = *settings;
    for (int i = 0; i < settings->replicas; i++) {
        TAILQ_INIT(&self->replicas[i].queue);
        self->replicas[i].status.counters.pages = settings->pages;
        self->replicas[i].prefixes =
            ls_prefix_index_create(settings->cached_tokens / LS_PAGE_TOKENS);
    }
    return self;
}

void ls_balancer_destroy(ls_balancer *balancer) {
    for (int i = 0; i < balancer->settings.replicas; i++)
        ls_prefix_index_destroy(balancer->replicas[i].prefixes);
    free(balancer);
}

/* Adds the request's load to its replica's with a `sign` of 1, or takes it away with -1. */
static void count_load(ls_balancer *self, const ls_assignment *assignment, int sign) {
    replica_state *replica = &self->replicas[assignment->replica];
    ls_replica_load *total = assignment->is_dispatched ? &replica->dispatched : &replica->queued;
    total->sequences += sign * assignment->load.sequences;
    total->prefill_tokens += sign * assignment->load.prefill_tokens;
    total->prefill_pages += sign * assignment->load.prefill_pages;
}

static double busyness(const ls_balancer *self, int replica) {
    const replica_state *state = &self->replicas[replica];
    return (double)(state->queued.sequences + state->dispatched.sequences) +
           (double)(state->queued.prefill_tokens + state->dispatched.prefill_tokens) /
               TOKENS_PER_SEQUENCE;
}

/* Appends a token to the request's sequence, and returns whether that has filled a page. */
static bool push_token(const ls_balancer *self, ls_assignment *assignment, int32_t token) {
    assignment->tail[assignment->tail_count] = token;
    assignment->tail_count = (assignment->tail_count + 1) % LS_PAGE_TOKENS;
    if (assignment->tail_count > 0 || self->settings.cached_tokens == 0)
        return false;
    assignment->last_hash =
        ls_digest(assignment->last_hash, assignment->tail, sizeof assignment->tail);
    assignment->page_hashes = ls_reserve(assignment->page_hashes, &assignment->page_capacity,
                                         assignment->page_count + 1, sizeof assignment->last_hash);
    assignment->page_hashes[assignment->page_count++] = assignment->last_hash;
    return true;
}

static ls_prefix_match match_on(const ls_balancer *self, const ls_assignment *assignment,
                                int replica) {
    return ls_prefix_index_match(self->replicas[replica].prefixes, assignment->page_hashes,
                                 assignment->reads_cache ? assignment->page_count : 0);
}

/* Whether a request should leave replica `from` for the less busy `to`, although it would lose
 * `lost_tokens` of cached prefix. `sharers` are the other unfinished requests with that prefix.
 *
 * A prefix without sharers is most likely a conversation's, and is given up only for a clear gain.
 * One with sharers, such as a system prompt, is worth having on several replicas: the cost of
 * computing it again is spread over all who use it. */
static bool is_worth_moving(const ls_balancer *self, int from, int to, int lost_tokens,
                            int sharers) {
    const double tolerated_ratio = 1.5;
    double cost = (double)lost_tokens / TOKENS_PER_SEQUENCE / (sharers + 1);
    double slack = sharers == 0 ? CONVERSATION_SLACK : 0;
    return lost_tokens <= 0 ||
           busyness(self, from) > tolerated_ratio * busyness(self, to) + cost + slack;
}

/* Whether replica `a` is less busy than `b`. Equally busy ones take turns. */
static bool is_less_busy(const ls_balancer *self, int a, int b) {
    if (busyness(self, a) != busyness(self, b))
        return busyness(self, a) < busyness(self, b);
    return self->replicas[a].last_routed < self->replicas[b].last_routed;
}

/* Returns the replica that has the longest prefix of the prompt, unless it is worth giving that up
 * for the least busy one. */
static int choose_replica(const ls_balancer *self, const ls_assignment *assignment) {
    int warmest = 0, least_busy = 0;
    ls_prefix_match longest = match_on(self, assignment, 0);
    for (int replica = 1; replica < self->settings.replicas; replica++) {
        ls_prefix_match match = match_on(self, assignment, replica);
        if (match.pages > longest.pages ||
            (match.pages == longest.pages && is_less_busy(self, replica, warmest))) {
            warmest = replica;
            longest = match;
        }
        if (is_less_busy(self, replica, least_busy))
            least_busy = replica;
    }
    int lost_tokens =
        (longest.pages - match_on(self, assignment, least_busy).pages) * LS_PAGE_TOKENS;
    return is_worth_moving(self, warmest, least_busy, lost_tokens, longest.users) ? least_busy
                                                                                  : warmest;
}

/* Returns the request's load if `cached_tokens` of its prompt need no prefill. */
static ls_replica_load initial_load(const ls_balancer *self, const ls_assignment *assignment,
                                    int cached_tokens) {
    const ls_step_limits *limits = &self->settings.limits;
    int tokens = assignment->prompt_tokens - cached_tokens;
    return (ls_replica_load){.sequences = assignment->load.sequences,
                             .prefill_tokens = tokens,
                             .prefill_pages =
                                 ls_sequence_pages(&limits->tables, limits->cp_size, tokens) *
                                 limits->cp_size};
}

/* Queues the request behind all those that are at least as urgent. */
static void enqueue(replica_state *replica, ls_assignment *assignment) {
    ls_assignment *before = TAILQ_LAST(&replica->queue, assignment_queue);
    while (before && before->priority > assignment->priority)
        before = TAILQ_PREV(before, assignment_queue, link);
    if (before)
        TAILQ_INSERT_AFTER(&replica->queue, before, assignment, link);
    else
        TAILQ_INSERT_HEAD(&replica->queue, assignment, link);
}

/* Puts the request in the replica's queue. */
static void assign(ls_balancer *self, ls_assignment *assignment, int replica) {
    replica_state *state = &self->replicas[replica];
    assignment->replica = replica;
    assignment->cached_tokens = match_on(self, assignment, replica).pages * LS_PAGE_TOKENS;
    assignment->load = initial_load(self, assignment, assignment->cached_tokens);
    count_load(self, assignment, +1);
    for (int i = 0; i < assignment->page_count; i++)
        ls_prefix_index_acquire(state->prefixes, assignment->page_hashes[i]);
    enqueue(state, assignment);
    state->last_routed = ++self->routed;
}

/* Undoes `assign`. The pages are released from the last to the first, as a cache evicts them. */
static void unassign(ls_balancer *self, ls_assignment *assignment) {
    replica_state *state = &self->replicas[assignment->replica];
    count_load(self, assignment, -1);
    for (int i = assignment->page_count - 1; i >= 0; i--)
        ls_prefix_index_release(state->prefixes, assignment->page_hashes[i],
                                assignment->is_dispatched);
    if (!assignment->is_dispatched)
        TAILQ_REMOVE(&state->queue, assignment, link);
}

ls_assignment *ls_balancer_add(ls_balancer *balancer, const ls_request *request, void *owner) {
    const char *tenant = request->tenant;
    ls_assignment *assignment = ls_alloc(1, sizeof *assignment);
    *assignment =
        (ls_assignment){.owner = owner,
                        .load.sequences = LS_MAX(LS_MAX(request->choices, request->beam_width), 1),
                        .slots_to_start = LS_MAX(request->beam_width, 1),
                        .priority = request->priority,
                        .prompt_tokens = (int)request->prompt_tokens,
                        .reads_cache = !request->prompt_logprobs,
                        .last_hash = ls_digest(balancer->settings.hash_key, tenant,
                                               tenant ? strlen(tenant) + 1 : 0)};
    for (size_t i = 0; i < request->prompt_tokens; i++)
        push_token(balancer, assignment, request->prompt[i]);
    assign(balancer, assignment, choose_replica(balancer, assignment));
    return assignment;
}

/* Whether the replica has this many slots and KV cache pages free, and so could start a request
 * that needs them at once. An idle replica takes any request. */
static bool has_room(const ls_balancer *self, int replica, int slots, int64_t pages) {
    const replica_state *state = &self->replicas[replica];
    int64_t free_pages = self->settings.pages - state->status.counters.held_pages;
    return state->dispatched.sequences == 0 ||
           (!state->status.has_backlog &&
            state->dispatched.sequences + slots <= self->settings.limits.slots &&
            state->dispatched.prefill_pages + pages <= free_pages);
}

static ls_assignment *dispatch(ls_balancer *self, ls_assignment *assignment) {
    TAILQ_REMOVE(&self->replicas[assignment->replica].queue, assignment, link);
    count_load(self, assignment, -1);
    assignment->is_dispatched = true;
    count_load(self, assignment, +1);
    return assignment;
}

/* Returns a request of the longest queue that replica `thief` should run instead, or NULL. An idle
 * replica takes one even if it loses its prefix: the one that loses least. */
static ls_assignment *find_request_to_steal(const ls_balancer *self, int thief) {
    int victim = 0;
    for (int replica = 1; replica < self->settings.replicas; replica++)
        if (self->replicas[replica].queued.sequences > self->replicas[victim].queued.sequences)
            victim = replica;
    ls_assignment *cheapest = NULL, *assignment = TAILQ_FIRST(&self->replicas[victim].queue);
    int least_lost_tokens = 0;
    for (int i = 0; assignment && i < STEAL_CANDIDATES;
         i++, assignment = TAILQ_NEXT(assignment, link)) {
        int cached_tokens = match_on(self, assignment, thief).pages * LS_PAGE_TOKENS;
        int lost_tokens = assignment->cached_tokens - cached_tokens;
        if (!has_room(self, thief, assignment->slots_to_start,
                      initial_load(self, assignment, cached_tokens).prefill_pages))
            continue;
        if (is_worth_moving(self, victim, thief, lost_tokens, /* sharers */ 0))
            return assignment;
        if (!cheapest || lost_tokens < least_lost_tokens) {
            cheapest = assignment;
            least_lost_tokens = lost_tokens;
        }
    }
    return self->replicas[thief].dispatched.sequences == 0 ? cheapest : NULL;
}

ls_assignment *ls_balancer_dispatch(ls_balancer *balancer) {
    for (int replica = 0; replica < balancer->settings.replicas; replica++) {
        ls_assignment *first = TAILQ_FIRST(&balancer->replicas[replica].queue);
        if (first && has_room(balancer, replica, first->slots_to_start, first->load.prefill_pages))
            return dispatch(balancer, first);
    }
    for (int thief = 0; thief < balancer->settings.replicas; thief++) {
        if (!TAILQ_EMPTY(&balancer->replicas[thief].queue) ||
            !has_room(balancer, thief, /* slots */ 1, /* pages */ 0))
            continue;
        ls_assignment *stolen = find_request_to_steal(balancer, thief);
        if (stolen) {
            unassign(balancer, stolen);
            assign(balancer, stolen, thief);
            return dispatch(balancer, stolen);
        }
    }
    return NULL;
}

void ls_balancer_note_event(ls_balancer *balancer, ls_assignment *assignment,
                            const ls_event *event) {
    if (event->of_prompt)
        return;
    /* A generated token shows that the prefill is over, so only the sequences count from now on. */
    count_load(balancer, assignment, -1);
    assignment->load =
        (ls_replica_load){.sequences = assignment->load.sequences - (event->state != LS_RUNNING)};
    count_load(balancer, assignment, +1);
    /* A chat's next prompt will contain this answer, so the first choice's pages are indexed too.
     */
    if (event->choice == 0 && push_token(balancer, assignment, event->token))
        ls_prefix_index_acquire(balancer->replicas[assignment->replica].prefixes,
                                assignment->last_hash);
}

void ls_balancer_remove(ls_balancer *balancer, ls_assignment *assignment) {
    unassign(balancer, assignment);
    free(assignment->page_hashes);
    free(assignment);
}

void ls_balancer_set_status(ls_balancer *balancer, int replica, ls_replica_status status) {
    balancer->replicas[replica].status = status;
}

ls_counters ls_balancer_counters(const ls_balancer *balancer, int replica) {
    const replica_state *state = &balancer->replicas[replica];
    ls_counters counters = state->status.counters;
    /* The report does not know yet of the latest dispatches and cancellations. */
    counters.running = (int)LS_MIN(counters.running, state->dispatched.sequences);
    counters.waiting =
        (int)(state->queued.sequences + state->dispatched.sequences) - counters.running;
    return counters;
}
