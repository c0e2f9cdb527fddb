/* The real prompts of `bench --input`. */
#ifndef LOCKSTEP_LAUNCH_BENCH_PROMPTS_H
#define LOCKSTEP_LAUNCH_BENCH_PROMPTS_H

#include "launch/cli/options.h"

typedef struct {
    ls_tokens *items;
    int count;
    int mean_tokens, most_tokens;
} prompt_list;

/* Tokenizes the first --requests lines of --input, which are requests as `generate` takes them.
 * Call free_prompt_list afterwards, even after a failure. */
bool read_prompt_list(const options *given, const ls_engine *engine, prompt_list *list,
                      ls_error *error);
void free_prompt_list(prompt_list *list);

#endif
