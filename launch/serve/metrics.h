/* The server's metrics, which /metrics reports in Prometheus's text format. */
#ifndef LOCKSTEP_LAUNCH_SERVE_METRICS_H
#define LOCKSTEP_LAUNCH_SERVE_METRICS_H

#include "launch/serve/http.h"
#include "lockstep/lockstep.h"

enum { BUCKETS = 21 };

typedef struct {
    int64_t counts[BUCKETS]; /* of each bucket alone, not cumulative */
    int64_t count;
    double sum_s;
} histogram;

typedef struct {
    ls_counters engine;    /* as of the last step */
    int64_t prompt_tokens; /* of accepted requests */
    int64_t abandoned;     /* requests whose clients disconnected or stopped reading */
    histogram time_to_first_token, inter_token_latency, request_latency;
} metrics;

/* Adds one duration to a histogram. */
void histogram_observe(histogram *values, double seconds);
/* Returns the body of /metrics in a new buffer, or NULL if memory has run out. */
struct evbuffer *print_metrics(const metrics *self, const http_counts *http, const char *model);

#endif
