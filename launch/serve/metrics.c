#include "launch/serve/metrics.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/span.h"

/* Bounds on the page's size, without the model's name, which escaping can double. */
enum { MAX_LINES = 128 + HISTOGRAMS * (BUCKETS + 4), MAX_REPLICA_LINES = 10, MAX_LINE_BYTES = 160 };

/* The upper bounds of the histograms' buckets. */
static const double bucket_bounds_s[BUCKETS] = {0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05,
                                                0.075, 0.1,    0.25,  0.5,  1,     2.5,   5,
                                                10,    25,     50,    100,  250,   1000,  INFINITY};

static const double bucket_bounds_tokens[BUCKETS] = {1,   2,   5,   10,  20,  50,  100,
                                                     200, 500, 1e3, 2e3, 5e3, 1e4, 2e4,
                                                     5e4, 1e5, 2e5, 5e5, 1e6, 2e6, INFINITY};

/* As in vLLM, each choice counts as a request in the histograms whose names start with "request".
 */
static const struct {
    const char *name, *help;
} histogram_table[HISTOGRAMS] = {
    [TIME_TO_FIRST_TOKEN] = {"vllm:time_to_first_token_seconds",
                             "Time from a request's arrival to each choice's first token."},
    [INTER_TOKEN_LATENCY] = {"vllm:inter_token_latency_seconds",
                             "Time between two tokens of a choice."},
    [TIME_PER_OUTPUT_TOKEN] = {"vllm:request_time_per_output_token_seconds",
                               "A choice's mean time between two tokens."},
    [REQUEST_LATENCY] = {"vllm:e2e_request_latency_seconds",
                         "Time from a request's arrival to its complete response."},
    [QUEUE_TIME] = {"vllm:request_queue_time_seconds", "Time in the queue, before the prefill."},
    [INFERENCE_TIME] = {"vllm:request_inference_time_seconds",
                        "Time from the start of the prefill to a choice's last token."},
    [PREFILL_TIME] = {"vllm:request_prefill_time_seconds",
                      "Time from the start of the prefill to a choice's first token."},
    [DECODE_TIME] = {"vllm:request_decode_time_seconds",
                     "Time from a choice's first token to its last."},
    [PROMPT_LENGTH] = {"vllm:request_prompt_tokens", "Tokens in a finished choice's prompt."},
    [OUTPUT_LENGTH] = {"vllm:request_generation_tokens",
                       "Tokens that a finished choice has generated."},
    [LONGEST_OUTPUT] = {"vllm:request_max_num_generation_tokens",
                        "Tokens that the longest of a prompt's choices has generated."},
};

static const int error_statuses[] = {HTTP_BADREQUEST, HTTP_UNAUTHORIZED, HTTP_FORBIDDEN,
                                     HTTP_NOTFOUND,   HTTP_BADMETHOD,    HTTP_ENTITYTOOLARGE,
                                     HTTP_TOO_MANY,   HTTP_INTERNAL,     HTTP_SERVUNAVAIL};

void start_metrics(metrics *self, const ls_engine *engine) {
    self->replica_count = ls_engine_summary(engine)->replicas;
    self->replicas = ls_alloc(self->replica_count, sizeof *self->replicas);
    for (int replica = 0; replica < self->replica_count; replica++)
        self->replicas[replica] = ls_engine_replica_counters(engine, replica);
}

static const double *bucket_bounds(histogram_kind kind) {
    return kind < PROMPT_LENGTH ? bucket_bounds_s : bucket_bounds_tokens;
}

void observe(metrics *self, histogram_kind kind, double value) {
    histogram *values = &self->histograms[kind];
    int bucket = 0;
    while (value > bucket_bounds(kind)[bucket])
        bucket++;
    values->counts[bucket]++;
    values->count++;
    values->sum += value;
}

static void observe_token(metrics *self, double arrival_s, choice_times *choice, double now_s) {
    if (choice->tokens++ > 0) {
        observe(self, INTER_TOKEN_LATENCY, now_s - choice->last_token_s);
    } else {
        observe(self, TIME_TO_FIRST_TOKEN, now_s - arrival_s);
        choice->first_token_s = now_s;
    }
    choice->last_token_s = now_s;
}

/* Divides a finished choice's time among the queue, its prefill and its decoding. */
static void observe_phases(metrics *self, double accepted_s, const choice_times *choice,
                           double running_s, double now_s) {
    double decode_s = choice->tokens > 0 ? now_s - choice->first_token_s : 0;
    observe(self, QUEUE_TIME, fmax(now_s - accepted_s - running_s, 0));
    observe(self, INFERENCE_TIME, running_s);
    observe(self, PREFILL_TIME, fmax(running_s - decode_s, 0));
    observe(self, DECODE_TIME, decode_s);
    observe(self, TIME_PER_OUTPUT_TOKEN, choice->tokens > 1 ? decode_s / (choice->tokens - 1) : 0);
}

void observe_event(metrics *self, request_times *times, const parsed_request *request, int prompt,
                   const ls_event *event) {
    int n = request->settings.choices;
    choice_times *choices = times->choices + (size_t)prompt * n, *choice = &choices[event->choice];
    double now_s = ls_seconds();
    if (!event->of_prompt && event->token >= 0)
        observe_token(self, times->arrival_s, choice, now_s);
    if (event->state == LS_RUNNING)
        return;
    self->finished_choices[event->state]++;
    observe_phases(self, times->accepted_s, choice, event->running_s, now_s);
    observe(self, PROMPT_LENGTH, (double)request->prompts[prompt].tokens.count);
    observe(self, OUTPUT_LENGTH, choice->tokens);
    if (!event->last)
        return;
    int most_tokens = 0;
    for (int i = 0; i < n; i++)
        most_tokens = LS_MAX(most_tokens, choices[i].tokens);
    observe(self, LONGEST_OUTPUT, most_tokens);
}

/* The body of /metrics so far, and the model_name label that every sample has. */
typedef struct {
    struct evbuffer *text;
    const char *label;
} metrics_page;

/* Returns the label model_name="...", escaped for Prometheus, as a string that the caller frees. */
static char *model_label(const char *model) {
    ls_buffer label = {0};
    ls_append(&label, ls_span_of("model_name=\""));
    for (; *model; model++) {
        if (strchr("\\\"\n", *model))
            ls_append(&label, ls_span_of("\\"));
        ls_append(&label, (ls_span){*model == '\n' ? "n" : model, 1});
    }
    ls_append(&label, (ls_span){"\"", 2}); /* with the terminating NUL */
    return label.text;
}

static void print_help_and_type(metrics_page page, const char *name, const char *type,
                                const char *help) {
    evbuffer_add_printf(page.text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

/* Prints a counter if the name has "_total", and otherwise a gauge. */
static void print_counter_or_gauge(metrics_page page, const char *name, double value,
                                   const char *help) {
    print_help_and_type(page, name, strstr(name, "_total") ? "counter" : "gauge", help);
    evbuffer_add_printf(page.text, "%s{%s} %.15g\n", name, page.label, value);
}

static void print_histogram(metrics_page page, const histogram *values, histogram_kind kind) {
    const char *name = histogram_table[kind].name;
    print_help_and_type(page, name, "histogram", histogram_table[kind].help);
    long long cumulative = 0;
    for (int bucket = 0; bucket < BUCKETS; bucket++) {
        char bound[24] = "+Inf";
        if (isfinite(bucket_bounds(kind)[bucket]))
            snprintf(bound, sizeof bound, "%.10g", bucket_bounds(kind)[bucket]);
        cumulative += values->counts[bucket];
        evbuffer_add_printf(page.text, "%s_bucket{%s,le=\"%s\"} %lld\n", name, page.label, bound,
                            cumulative);
    }
    evbuffer_add_printf(page.text, "%s_sum{%s} %.15g\n%s_count{%s} %lld\n", name, page.label,
                        values->sum, name, page.label, cumulative);
}

static void print_finish_reasons(metrics_page page, const metrics *self) {
    static const char name[] = "vllm:request_success_total";
    const struct {
        const char *reason;
        int64_t count;
    } reasons[] = {{"stop", self->finished_choices[LS_STOPPED]},
                   {"length", self->finished_choices[LS_AT_LENGTH]},
                   {"error", self->finished_choices[LS_BROKEN]},
                   {"abort", self->abandoned}};
    print_help_and_type(page, name, "counter", "Finished choices, and abandoned requests.");
    for (int i = 0; i < LS_COUNT(reasons); i++)
        evbuffer_add_printf(page.text, "%s{%s,finished_reason=\"%s\"} %lld\n", name, page.label,
                            reasons[i].reason, (long long)reasons[i].count);
}

static void print_speculation(metrics_page page, const ls_counters *total) {
    print_counter_or_gauge(page, "vllm:spec_decode_num_drafts_total", (double)total->drafts,
                           "Drafts that were verified.");
    print_counter_or_gauge(page, "vllm:spec_decode_num_draft_tokens_total",
                           (double)total->draft_tokens, "Tokens in those drafts.");
    print_counter_or_gauge(page, "vllm:spec_decode_num_accepted_tokens_total",
                           (double)total->accepted_tokens, "Draft tokens that were accepted.");
}

static double cache_usage(const ls_counters *counters) {
    return (double)counters->held_pages / (double)counters->pages;
}

/* Prints the metrics that show how the load is spread, with a sample for each replica. */
static void print_replicas(metrics_page page, const metrics *self) {
    static const struct {
        const char *name, *type, *help;
    } series[] = {
        {"lockstep:replica_requests_waiting", "gauge", "Sequences in a replica's queue."},
        {"lockstep:replica_requests_running", "gauge", "Sequences in a replica's batch."},
        {"lockstep:replica_kv_cache_usage_perc", "gauge",
         "The share of a replica's KV cache that sequences hold."},
        {"lockstep:replica_requests_total", "counter", "Prompts that a replica was given."},
        {"lockstep:replica_prefix_cache_hits_total", "counter",
         "Prompt tokens found in a replica's prefix cache."},
    };
    for (int i = 0; i < LS_COUNT(series); i++) {
        print_help_and_type(page, series[i].name, series[i].type, series[i].help);
        for (int replica = 0; replica < self->replica_count; replica++) {
            const ls_counters *own = &self->replicas[replica];
            const double values[LS_COUNT(series)] = {own->waiting, own->running, cache_usage(own),
                                                     (double)own->requests,
                                                     (double)own->cached_tokens};
            evbuffer_add_printf(page.text, "%s{%s,replica=\"%d\"} %.15g\n", series[i].name,
                                page.label, replica, values[i]);
        }
    }
}

/* Metrics that vLLM also has use its names, because routers and dashboards look for those. */
struct evbuffer *print_metrics(const metrics *self, const http_counts *http, const char *model) {
    /* All memory is allocated at the start, so that a failure cannot cut the page short. */
    struct evbuffer *text = evbuffer_new();
    int lines = MAX_LINES + MAX_REPLICA_LINES * self->replica_count;
    if (evbuffer_expand(text, lines * (MAX_LINE_BYTES + 2 * strlen(model))) != 0) {
        evbuffer_free(text);
        return NULL;
    }
    char *label = model_label(model);
    metrics_page page = {text, label};
    ls_counters total = {0};
    for (int replica = 0; replica < self->replica_count; replica++)
        total = ls_add_counters(total, self->replicas[replica]);
    print_counter_or_gauge(page, "vllm:num_requests_waiting", total.waiting,
                           "Sequences in the queue.");
    print_counter_or_gauge(page, "vllm:num_requests_running", total.running,
                           "Sequences in the batch.");
    print_counter_or_gauge(page, "vllm:kv_cache_usage_perc", cache_usage(&total),
                           "The share of the KV cache that sequences hold, from 0 to 1.");
    print_counter_or_gauge(page, "vllm:prefix_cache_queries_total", (double)self->prompt_tokens,
                           "Prompt tokens looked up in the prefix cache.");
    print_counter_or_gauge(page, "vllm:prefix_cache_hits_total", (double)total.cached_tokens,
                           "Prompt tokens found in the prefix cache.");
    print_counter_or_gauge(page, "vllm:num_preemptions_total", (double)total.preemptions,
                           "Preemptions of running sequences, to free KV cache.");
    print_counter_or_gauge(page, "vllm:prompt_tokens_total", (double)self->prompt_tokens,
                           "Tokens of accepted prompts.");
    /* Each generated token is observed in exactly one of these two histograms. */
    print_counter_or_gauge(page, "vllm:generation_tokens_total",
                           (double)(self->histograms[TIME_TO_FIRST_TOKEN].count +
                                    self->histograms[INTER_TOKEN_LATENCY].count),
                           "Tokens generated.");
    print_finish_reasons(page, self);
    print_speculation(page, &total);
    for (histogram_kind kind = 0; kind < HISTOGRAMS; kind++)
        print_histogram(page, &self->histograms[kind], kind);
    print_counter_or_gauge(page, "lockstep:connections", http->connections, "Open connections.");
    print_counter_or_gauge(page, "lockstep:abandoned_total", (double)self->abandoned,
                           "Requests whose clients disconnected or stopped reading.");
    print_help_and_type(page, "lockstep:refusals_total", "counter", "Requests that got an error.");
    for (int i = 0; i < LS_COUNT(error_statuses); i++)
        evbuffer_add_printf(page.text, "lockstep:refusals_total{%s,status=\"%d\"} %lld\n", label,
                            error_statuses[i],
                            (long long)http->errors_by_status[error_statuses[i]]);
    if (self->replica_count > 1)
        print_replicas(page, self);
    free(label);
    return page.text;
}
