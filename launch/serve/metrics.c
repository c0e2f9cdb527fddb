#include "launch/serve/metrics.h"

#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "text/span.h"

static const double bounds_s[BUCKETS] = {0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05,
                                         0.075, 0.1,    0.25,  0.5,  1,     2.5,   5,
                                         10,    25,     50,    100,  250,   1000,  INFINITY};

static const int refusal_statuses[] = {HTTP_BADREQUEST, HTTP_UNAUTHORIZED, HTTP_FORBIDDEN,
                                       HTTP_NOTFOUND,   HTTP_BADMETHOD,    HTTP_ENTITYTOOLARGE,
                                       HTTP_TOO_MANY,   HTTP_INTERNAL,     HTTP_SERVUNAVAIL};

void observe(histogram *into, double seconds) {
    int bucket = 0;
    while (seconds > bounds_s[bucket])
        bucket++;
    into->counts[bucket]++;
    into->count++;
    into->sum_s += seconds;
}

typedef struct {
    struct evbuffer *text;
    const char *label;
} page;

static char *label_of(const char *model) {
    ls_buffer label = {0};
    ls_append(&label, ls_span_of("model_name=\""));
    for (; *model; model++) {
        if (strchr("\\\"\n", *model))
            ls_append(&label, ls_span_of("\\"));
        ls_append(&label, (ls_span){*model == '\n' ? "n" : model, 1});
    }
    ls_append(&label, (ls_span){"\"", 2});
    return label.text;
}

static void declare(page to, const char *name, const char *type, const char *help) {
    evbuffer_add_printf(to.text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void print_number(page to, const char *name, double value, const char *help) {
    declare(to, name, strstr(name, "_total") ? "counter" : "gauge", help);
    evbuffer_add_printf(to.text, "%s{%s} %.15g\n", name, to.label, value);
}

static void print_histogram(page to, const char *name, const histogram *of, const char *help) {
    declare(to, name, "histogram", help);
    long long below = 0;
    for (int bucket = 0; bucket < BUCKETS; bucket++) {
        char bound[16] = "+Inf";
        if (isfinite(bounds_s[bucket]))
            snprintf(bound, sizeof bound, "%g", bounds_s[bucket]);
        below += of->counts[bucket];
        evbuffer_add_printf(to.text, "%s_bucket{%s,le=\"%s\"} %lld\n", name, to.label, bound,
                            below);
    }
    evbuffer_add_printf(to.text, "%s_sum{%s} %.15g\n%s_count{%s} %lld\n", name, to.label, of->sum_s,
                        name, to.label, below);
}

/* Routers and dashboards look for vLLM's names, so what it also has is called the same. */
struct evbuffer *print_metrics(const metrics *self, const http_counts *http, const char *model) {
    char *label = label_of(model);
    page to = {evbuffer_new(), label};
    const ls_counters *engine = &self->engine;
    print_number(to, "vllm:num_requests_waiting", engine->waiting, "Sequences in the queue.");
    print_number(to, "vllm:num_requests_running", engine->running, "Sequences in the batch.");
    print_number(to, "vllm:kv_cache_usage_perc", (double)engine->held_pages / (double)engine->pages,
                 "The share of the KV cache that sequences hold, from 0 to 1.");
    print_number(to, "vllm:prefix_cache_queries_total", (double)self->prompt_tokens,
                 "Prompt tokens that could have been cached.");
    print_number(to, "vllm:prefix_cache_hits_total", (double)engine->cached_tokens,
                 "Prompt tokens that were cached.");
    print_number(to, "vllm:num_preemptions_total", (double)engine->preemptions,
                 "Sequences that had to give up their pages.");
    print_number(to, "vllm:prompt_tokens_total", (double)self->prompt_tokens,
                 "Tokens of accepted prompts.");
    print_number(to, "vllm:generation_tokens_total",
                 (double)(self->first_token.count + self->between_tokens.count),
                 "Tokens generated.");
    print_histogram(to, "vllm:time_to_first_token_seconds", &self->first_token,
                    "From a request's arrival to each choice's first token.");
    print_histogram(to, "vllm:inter_token_latency_seconds", &self->between_tokens,
                    "Between two tokens of a choice.");
    print_histogram(to, "vllm:e2e_request_latency_seconds", &self->whole_request,
                    "From a request's arrival to its full answer.");
    print_number(to, "lockstep:connections", http->connections, "Open connections.");
    print_number(to, "lockstep:abandoned_total", (double)self->abandoned,
                 "Requests whose clients left or stopped reading.");
    declare(to, "lockstep:refusals_total", "counter", "Requests that got an error.");
    for (int i = 0; i < LS_COUNT(refusal_statuses); i++)
        evbuffer_add_printf(to.text, "lockstep:refusals_total{%s,status=\"%d\"} %lld\n", label,
                            refusal_statuses[i], (long long)http->refusals[refusal_statuses[i]]);
    free(label);
    return to.text;
}
