/* Stand-ins for the forward pass, which only benchmarks run. Their results have no meaning. */
#ifndef LOCKSTEP_ENGINE_MEASURE_DUMMY_PASS_H
#define LOCKSTEP_ENGINE_MEASURE_DUMMY_PASS_H

#include "engine/model/pass.h"

/* Fills the batch's KV cache entries with values of a realistic size, in a small fraction of the
 * time of a real prefill, so that a benchmark can get to long-context decoding quickly. */
void ls_dummy_prefill(const ls_pass *pass, const ls_batch *batch);

/* Runs one large matrix product on scratch memory, to find the device's peak rate: the first
 * layer's down or attention output projection, whichever is larger. Returns its FLOPs. */
double ls_run_benchmark_matmul(const ls_pass *pass, int tokens);

#endif
