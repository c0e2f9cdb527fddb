/* Gives vLLM's options their meaning here, so that a `vllm serve` command line works. docs/vllm.md
 * lists them. */
#ifndef LOCKSTEP_LAUNCH_CLI_VLLM_H
#define LOCKSTEP_LAUNCH_CLI_VLLM_H

#include "launch/cli/options.h"

typedef enum {
    ALWAYS_SO,   /* Lockstep does that anyway */
    IGNORED,     /* it tunes something that Lockstep does not have; the start-up log names it */
    MEANS,       /* it stands for the option `text`, with `our_value` or else with its own value */
    REFUSED,     /* `text` names the nearest thing */
    REVISION,    /* it is a part of the model's name */
    SPECULATION, /* it is the JSON of --speculative-config, or one key of that */
} vllm_effect;

/* What an option of vLLM's does with some of its values. */
typedef struct {
    const char *name;
    const char *values; /* as in "a|b"; "*" for any, and NULL if the option takes none */
    vllm_effect effect;
    const char *text, *our_value;
} vllm_rule;

/* Returns the first rule for an option, or NULL. As in vLLM, "name.key" sets one key of an option
 * whose value is JSON. */
const vllm_rule *find_vllm_rule(const char *name);
/* Applies an option that has a rule. `value` is empty if it takes none. */
bool apply_vllm_option(const char *name, const char *value, options *parsed, ls_error *error);
/* Applies the options that depend on others, once the whole command line has been read. */
bool finish_vllm_options(options *parsed, ls_error *error);
void free_vllm_options(vllm_options *vllm);

/* Returns the number of ranks that --tensor-parallel-size and --data-parallel-size ask for, or 0 if
 * neither is given. */
int count_wanted_ranks(const options *given);
/* Fails if the job's number of ranks is not what --tensor-parallel-size asks for. */
bool check_rank_count(const options *given, int ranks, ls_error *error);

#endif
