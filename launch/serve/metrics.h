/* The server's metrics, which /metrics reports in Prometheus's text format. */
#ifndef LOCKSTEP_LAUNCH_SERVE_METRICS_H
#define LOCKSTEP_LAUNCH_SERVE_METRICS_H

#include "launch/serve/http.h"
#include "lockstep/lockstep.h"

enum { BUCKETS = 21 };

typedef struct {
    int64_t counts[BUCKETS]; /* of each bucket alone, not cumulative */
    int64_t count;
    double sum;
} histogram;

typedef enum {
    /* Of seconds. */
    TIME_TO_FIRST_TOKEN,
    INTER_TOKEN_LATENCY,
    TIME_PER_OUTPUT_TOKEN,
    REQUEST_LATENCY,
    QUEUE_TIME,
    INFERENCE_TIME,
    PREFILL_TIME,
    DECODE_TIME,
    /* Of tokens. */
    PROMPT_LENGTH,
    OUTPUT_LENGTH,
    LONGEST_OUTPUT,
    HISTOGRAMS
} histogram_kind;

typedef struct {
    ls_counters *replicas; /* each one's, as of its last step */
    int replica_count;
    int64_t prompt_tokens; /* of accepted requests */
    int64_t abandoned;     /* requests whose clients disconnected or stopped reading */
    int64_t finished_choices[LS_BROKEN + 1]; /* by their last state */
    histogram histograms[HISTOGRAMS];
} metrics;

/* When the tokens of a choice have come. */
typedef struct {
    int tokens;
    double first_token_s, last_token_s;
} choice_times;

/* What the metrics need to remember about a request. */
typedef struct {
    double arrival_s, accepted_s;
    choice_times *choices; /* [prompt][n]; NULL until the engine has accepted the request */
} request_times;

/* Reads the first counters of a loaded engine. The caller frees self->replicas in the end. */
void start_metrics(metrics *self, const ls_engine *engine);
/* Adds one value to a histogram. */
void observe(metrics *self, histogram_kind kind, double value);
/* Counts an event of the request's prompt number `prompt`. */
void observe_event(metrics *self, request_times *times, const parsed_request *request, int prompt,
                   const ls_event *event);
/* Returns the body of /metrics in a new buffer, or NULL if memory has run out. */
struct evbuffer *print_metrics(const metrics *self, const http_counts *http, const char *model);

#endif
