/* What /metrics reports, in Prometheus's text format. */
#ifndef LOCKSTEP_LAUNCH_SERVE_METRICS_H
#define LOCKSTEP_LAUNCH_SERVE_METRICS_H

#include "launch/serve/http.h"
#include "lockstep/lockstep.h"

enum { BUCKETS = 21 };

typedef struct {
    int64_t counts[BUCKETS], count;
    double sum_s;
} histogram;

typedef struct {
    ls_counters engine;
    int64_t prompt_tokens, abandoned;
    histogram first_token, between_tokens, whole_request;
} metrics;

void observe(histogram *into, double seconds);
struct evbuffer *print_metrics(const metrics *self, const http_counts *http, const char *model);

#endif
